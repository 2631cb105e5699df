"""Rollouts: a sampler that follows the trainer's weights plays the training and the held-out tasks."""

from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import torch

from cope_data._util.errors import CopeError, InputError, plural
from cope_data._util.progress import log, track
from cope_data.analysis.run_records import what_was_played
from cope_data.episode import Episode
from cope_envs.evaluation.conditions import conditions
from cope_envs.evaluation.task_lists import choose_tasks
from cope_envs.rollout.context import RequestContext
from cope_envs.rollout.pool import RolloutPool
from cope_envs.settings import Sampling
from cope_envs.specs import EnvSpec, EpisodeSpec, text_env
from cope_train.engine.models import TINY, best_device, context_length, empty_model, load_for_inference
from cope_train.engine.saving import plain_weights
from cope_train.engine.trainer import Trainer
from cope_train.online.curriculum import POLICY
from cope_train.online.recipe import Recipe
from cope_train.online.training_tasks import also_trained_on
from cope_train.samplers.hf import TransformersPolicy
from cope_train.tokenize.encoder import Encoder
from cope_train.tokenize.replies import reply_parsing

if TYPE_CHECKING:
    from cope_train.samplers.vllm import VLLMPolicy


class Gathered(NamedTuple):
    everyone: list[Episode]
    """All ranks' episodes, in the order planned. Those of other ranks have no messages or prompts."""
    own: list[Episode]


class HeldOut:
    """The evaluation's episodes, which are the same each time, and a record that `cope compare` can check."""

    def __init__(self, recipe: Recipe) -> None:
        self.sampling = Sampling(temperature=recipe.eval.temperature, max_new_tokens=recipe.max_new_tokens)
        self.specs = [part.held_out_env for part in recipe.by_env.values()]
        self.plans: list[EpisodeSpec] = []
        records = {label: self._add(part) for label, part in recipe.by_env.items()}
        self.record = records.popitem()[1] if len(records) == 1 else _record_of_mix(records)

    def _add(self, recipe: Recipe) -> dict[str, Any]:
        """Plan one env's episodes, and return its record."""
        spec, settings = recipe.held_out_env, recipe.eval
        if spec == recipe.training_env and not (spec.env_class.eval_split or settings.task_list):
            raise InputError(
                f"{recipe.env} names no held-out split. Choose its tasks with eval.env_settings or "
                "eval.task_list, or set eval.every to 0."
            )
        name = f"held-out/{spec.label}" if len(self.specs) > 1 else "held-out"
        with closing(spec.make()) as made:
            env = text_env(made)
            tasks = choose_tasks(env, settings.task_list, settings.tasks, seed=0)
            if seen := also_trained_on(recipe, env, {task.id for task in tasks}):
                log.warning(
                    f"{seen:,} of the {len(tasks):,} held-out tasks of {spec.label} are also trained on. "
                    "Name them in eval.task_list to keep them out, or give eval.env_settings another split."
                )
            if env.caveat:
                log.warning(f"Of the held-out tasks: {env.caveat}")
            for task in tasks:
                plan = EpisodeSpec.of(spec, env, task, seed=0, id="")
                self.plans += plan.repeated(settings.repeats, name, policy=POLICY)
            return conditions(spec, env, self.sampling, seed=0)


def _record_of_mix(records: dict[str, dict[str, Any]]) -> dict[str, Any]:
    flat = {f"{label}.{key}": value for label, record in records.items() for key, value in record.items()}
    caveats = " ".join(filter(None, (record["caveat"] for record in records.values())))
    return flat | {"env": " and ".join(map(what_was_played, records.values())), "caveat": caveats or None}


def is_from(episode: Episode, env_label: str) -> bool:
    """An episode's `env` may go on to name a domain."""
    return f"{episode.env}/".startswith(f"{env_label}/")


def check_sampler(recipe: Recipe) -> None:
    reply_parsing()
    if recipe.sampler != "vllm":
        return
    from cope_train.samplers.vllm import check_engine

    check_engine(recipe.vllm)
    if spread := [key for key, value in recipe.vllm.items() if key.endswith("_parallel_size") and value != 1]:
        raise InputError(
            f"vllm.{spread[0]} must be 1: each device has an engine of its own. "
            "To use more devices, start a process for each with torchrun or accelerate launch."
        )
    if best_device().type == "cpu" and recipe.model != TINY and _has_experts(recipe.model):
        # It repacks their weights for its kernel only at the first load, and would sample nonsense.
        raise InputError("On a CPU, vLLM cannot take new weights for experts. Set sampler to hf.")


def _has_experts(model: str) -> bool:
    return any("Experts" in type(module).__name__ for module in empty_model(model).modules())


class Rollouts:
    def __init__(self, recipe: Recipe, start: str, trainer: Trainer, encoder: Encoder) -> None:
        self._recipe, self._trainer, self._ranks = recipe, trainer, trainer.ranks
        self._closing = ExitStack()
        self._sampling = Sampling(temperature=recipe.temperature, max_new_tokens=recipe.max_new_tokens)
        context = context_length(trainer.model, recipe.max_episode_tokens)
        self._sampler: TransformersPolicy | VLLMPolicy
        if recipe.sampler == "vllm":
            self._sampler = self._start_vllm(start, context)
        else:
            # Ranks sample for different lengths of time, so none can wait on another's shards.
            model = trainer.model
            if self._ranks.count > 1:
                model = load_for_inference(start, self._ranks.device, trainer.bfloat16)
            self._sampler = TransformersPolicy(
                model, encoder, self._sampling, context=context, bfloat16=trainer.bfloat16
            )
        self.sync_weights()
        self.requests = RequestContext()
        """One for all pools, so that a request which a customer's server refuses is adapted only once."""
        self._pools = self._open((part.training_env for part in recipe.by_env.values()), self._closing)

    def sample(self, plans: Sequence[EpisodeSpec]) -> Gathered:
        block = self._recipe.minibatch_groups * self._recipe.group
        episodes = self._play(self._pools, plans, block, "Sampling")
        self._sampler.rest()
        return episodes

    def evaluate(self, held_out: HeldOut) -> Gathered:
        self._sampler.sampling = held_out.sampling
        with ExitStack() as stack:
            pools = self._open(held_out.specs, stack)
            episodes = self._play(pools, held_out.plans, len(held_out.plans), "Evaluating")
        self._sampler.sampling = self._sampling
        self._sampler.forget()
        return episodes

    def sync_weights(self) -> None:
        """Give the sampler the trainer's present weights, and see that they work before they are saved."""
        model, sampler = self._trainer.model, self._sampler
        if not isinstance(sampler, TransformersPolicy):
            sampler.take_weights(model)
        elif sampler.model is not model:
            for name, weights in plain_weights(model):
                sampler.model.get_parameter(name).detach().copy_(weights)
        sampler.try_out()

    def close(self) -> None:
        self._closing.close()

    def _start_vllm(self, start: str, context: int | None) -> "VLLMPolicy":
        from cope_train.samplers.vllm import VLLMPolicy

        engine = {
            "load_format": "dummy",  # its weights come from the trainer
            "dtype": torch.bfloat16 if self._trainer.bfloat16 else torch.float32,
            "max_model_len": context,
            "enable_sleep_mode": self._ranks.device.type == "cuda",  # it takes turns with the trainer
        }
        sampler = VLLMPolicy(start, self._sampling, **engine | self._recipe.vllm)
        self._closing.callback(sampler.shut_down)
        return sampler

    def _open(self, envs: Iterable[EnvSpec], stack: ExitStack) -> dict[str, RolloutPool]:
        pools, everything = {}, self._recipe.tasks * self._recipe.group
        for env in envs:
            usual = env.env_class.usual_concurrency if env.env_class.blocking else everything
            pool = RolloutPool(env, self._sampler, self._recipe.concurrency or usual, self.requests)
            pools[env.label] = stack.enter_context(closing(pool))
        return pools

    def _play(
        self, pools: Mapping[str, RolloutPool], plans: Sequence[EpisodeSpec], block: int, label: str
    ) -> Gathered:
        mine = self._ranks.share(plans, block)
        with closing(_env_by_env(pools, mine)) as playing:
            played = list(track(playing, label, len(mine)))
        others = self._ranks.gather(list(map(_outline, played))) if self._ranks.count > 1 else []
        by_id = {episode.id: episode for episode in [*others, *played]}
        episodes = [by_id[plan.episode.id] for plan in plans]
        self._check(episodes)
        return Gathered(episodes, [by_id[plan.episode.id] for plan in mine])

    def _check(self, episodes: Sequence[Episode]) -> None:
        errors = Counter(episode.error for episode in episodes if episode.status == "error")
        if errors.total() == len(episodes) or errors.total() > self._recipe.max_error_share * len(episodes):
            [(commonest, _)] = errors.most_common(1)
            raise CopeError(
                f"Stopped: {errors.total():,} of {plural(len(episodes), 'episode')} ended in an error, with "
                f"max_error_share at {self._recipe.max_error_share:g}. The commonest: {commonest}"
            )
        if not any(episode.turns for episode in episodes):
            raise InputError(
                "No episode's first prompt left room for a reply. Raise max_episode_tokens, "
                "or use a model with a longer context."
            )


def _env_by_env(
    pools: Mapping[str, RolloutPool], plans: Sequence[EpisodeSpec]
) -> Generator[Episode, None, None]:
    for label, pool in pools.items():
        yield from pool.play([plan for plan in plans if is_from(plan.episode, label)])


def _outline(episode: Episode) -> Episode:
    """What other ranks need to know of an episode. Its prompts grow with the square of its length."""
    without = msgspec.structs.replace
    turns = (
        without(turn, sample=turn.sample and without(turn.sample, prompt_ids=())) for turn in episode.turns
    )
    return without(episode, messages=(), tools=(), turns=tuple(turns))
