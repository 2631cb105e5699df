"""The loop of `cope train`: sample groups, weigh them, update, evaluate, save."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from cope_data._util.files import as_path
from cope_data._util.progress import log, track
from cope_data.analysis.run_logs import RunLog
from cope_data.episode import Episode
from cope_data.forecast import Wording, choose_layout, layout_votes
from cope_envs.evaluation.resuming import with_adaptations
from cope_train.engine.checkpoint import Line
from cope_train.engine.lora import load_for_training
from cope_train.engine.memory import within_memory
from cope_train.engine.models import TINY, load_tokenizer
from cope_train.engine.ranks import Ranks
from cope_train.engine.trainer import Trainer
from cope_train.online import metrics, mixing
from cope_train.online.curriculum import Curriculum
from cope_train.online.metrics import Clock
from cope_train.online.objective import Weight, make_minibatch
from cope_train.online.recipe import Recipe
from cope_train.online.rollouts import HeldOut, Rollouts, check_sampler
from cope_train.online.stalls import stall_warnings
from cope_train.online.trackers import check_trackers, tracking
from cope_train.online.train_folder import TrainFolder
from cope_train.online.training_tasks import data_versions
from cope_train.online.update import Updater
from cope_train.tiny import tiny_model
from cope_train.tiny.warm_start import make_warm_start
from cope_train.tokenize.encoder import Encoder


@dataclass(frozen=True)
class _Loop:
    recipe: Recipe
    folder: TrainFolder
    curriculum: Curriculum | mixing.MixedCurriculum
    held_out: HeldOut | None
    encoder: Encoder
    rollouts: Rollouts
    updater: Updater

    def step(self, step: int, clock: Clock) -> Line:
        recipe = self.recipe
        before = self._evaluate(0, "start_", clock) if step == 1 else {}
        with clock("sample"):
            episodes, own = self.rollouts.sample(self.curriculum.plan(step))
        with clock("build"):
            weighed = self.curriculum.weigh(episodes)
            weights = {id: Weight(*both) for id, *both in weighed["episode_id", "base", "weight"].iter_rows()}
            wording, size = self._wording(own), recipe.minibatch_groups * recipe.group
            minibatches = [
                make_minibatch(episodes[first : first + size], weights, recipe, self.encoder, wording)
                for first in range(0, len(episodes), size)
            ]
        with clock("update"):
            losses = self.updater.update(minibatches)
        with clock("renew"):
            self.rollouts.sync_weights()
        after = self._evaluate(step, "eval_", clock) if self._due(step, recipe.eval.every) else {}
        with clock("save"):
            self.folder.add_episodes(own, step, with_adaptations({}, self.rollouts.requests.adaptations))
        rates = mixing.step_rates(recipe, episodes) | metrics.forecast_mix(weighed)
        return {"step": step} | rates | losses | before | after

    def run(self, trainer: Trainer, send: Callable[[Line], None]) -> None:
        recipe, folder, lines = self.recipe, self.folder, self.folder.progress.lines
        for step in track(range(len(lines) + 1, recipe.steps + 1), "Training", recipe.steps, done=len(lines)):
            clock = Clock()
            lines.append(self.step(step, clock) | clock.read())
            if self._due(step, recipe.save_every):
                with clock("save"):
                    folder.progress.window = self.curriculum.window
                    folder.save(trainer)
            lines[-1] |= clock.read()
            folder.write_line(lines[-1])
            send(lines[-1])
            log.info(metrics.in_brief(lines[-1]))
            for warning in metrics.warnings(lines, recipe.window) + stall_warnings(lines, recipe):
                log.warning(warning)

    def _wording(self, own: Sequence[Episode]) -> Wording:
        """With `auto`, all ranks' successes in the first step that has any choose the whole run's layout."""
        recipe, progress = self.recipe, self.folder.progress
        if recipe.layout != "auto":
            return Wording.asking_for(recipe.actions, recipe.layout)
        if progress.layout is None:
            votes = self.folder.ranks.gather(
                [layout_votes(each, recipe.targets) for each in own if each.success]
            )
            progress.layout = choose_layout(votes) if votes else None
        return Wording.asking_for(recipe.actions, progress.layout or "list")

    def _evaluate(self, step: int, prefix: str, clock: Clock) -> Line:
        if self.held_out is None:
            return {}
        with clock("eval"):
            episodes, own = self.rollouts.evaluate(self.held_out)
            record = with_adaptations(self.held_out.record, self.rollouts.requests.adaptations)
            self.folder.add_evaluation(own, step, record | {"policy": f"step {step}"})
        return mixing.held_out_rates(self.recipe, episodes, prefix)

    def _due(self, step: int, every: int) -> bool:
        return step == self.recipe.steps or bool(every and step % every == 0)


def run(recipe: Recipe, out: Path) -> RunLog:
    """Check all that can be checked without a model, take the folder, and do what is left to do in it."""
    ranks = Ranks()
    with ranks.only_main_logs():
        check_trackers(recipe)
        check_sampler(recipe)
        curriculum = mixing.make_curriculum(recipe)
        held_out = HeldOut(recipe) if recipe.eval.every else None
        folder = TrainFolder(out, asdict(recipe), ranks, data_versions(recipe))
        with folder.held():
            if folder.finished():
                log.info(f"{folder.path} already holds this run, finished.")
            else:
                with within_memory(recipe.model, recipe, ranks):
                    _train(recipe, folder, curriculum, held_out)
    # FSDP ties a model into cycles, and a script's next run needs the device's memory.
    if ranks.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
    return RunLog.read(folder.path)


def _train(
    recipe: Recipe,
    folder: TrainFolder,
    curriculum: Curriculum | mixing.MixedCurriculum,
    held_out: HeldOut | None,
) -> None:
    start = _starting_model(recipe, folder)
    encoder = Encoder(load_tokenizer(start))
    encoder.replies.check(tools=any(part.training_env.has_tools for part in recipe.by_env.values()))
    torch.manual_seed(recipe.seed)
    trainer = Trainer(load_for_training(start, recipe, folder.ranks), recipe, folder.ranks)
    updater = Updater(recipe, trainer, start)
    curriculum.window = folder.resume(trainer).window
    with ExitStack() as stack:
        if tiny_model.is_tiny(trainer.model):
            stack.enter_context(tiny_model.one_thread())
            gc.freeze()  # a full collection walks all that is imported, and takes about as long as its step
            stack.callback(gc.unfreeze)
        rollouts = stack.enter_context(closing(Rollouts(recipe, start, trainer, encoder)))
        send = stack.enter_context(tracking(recipe, folder))
        _Loop(recipe, folder, curriculum, held_out, encoder, rollouts, updater).run(trainer, send)
    folder.export(trainer, encoder.tokenizer, folder.model)


def _starting_model(recipe: Recipe, folder: TrainFolder) -> str:
    if recipe.model != TINY:
        return str(as_path(recipe.model)) if as_path(recipe.model).is_dir() else recipe.model
    folder.write_manifest()
    return str(folder.ranks.on_main(lambda: make_warm_start(recipe, folder.path / "warm-start")))
