"""A whole `cope train` step against a step of TRL's `GRPOTrainer` through our adapter, in float32.

Both sides start from one tiny model, play the same tasks in groups of 8, and take one AdamW step on each
batch, with no KL penalty. Ours alone adds the forecast loss and saves its episodes. The adapter samples with
our sampler, so TRL gains from it too. Times are means over the steps after the first, which makes the envs.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import cyclopts
import torch
from huggingface_hub import constants
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from cope_data import Store
from cope_train.engine.models import load_model, load_tokenizer
from cope_train.integrations.trl import EnvRollouts
from cope_train.online.loop import run
from cope_train.online.recipe import Recipe
from cope_train.online.recipe_files import load_recipe
from cope_train.tiny.warm_start import make_warm_start

_GRPO = {"method": "grpo", "group": 8, "auxiliary": "forecast", "lr": 1e-5, "bfloat16": False}
_GRPO |= {"max_tokens": 2048, "eval.every": 0}  # on a CPU, smaller passes are quicker
_ALFWORLD = {"tasks": 4, "task_pool": 600, "env_settings.max_steps": 30}
_ALFWORLD |= {"warm_start.steps": 600, "warm_start.forecast_coef": 1}
_RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "helpdesk": ("helpdesk", {"tasks": 16}),
    "alfworld": ("alfworld-tiny", _ALFWORLD),
}
_TRL = {
    "helpdesk": [(16, 2), (16, 1), (8, 2), (32, 2), (4, 2)],
    "alfworld": [(4, 2), (4, 1), (2, 2), (1, 2), (8, 2)],
}
"""Micro-batch sizes and threads. The first is the fastest that --sweep has found."""


class Step(NamedTuple):
    seconds: float
    sampling: float
    turns: float

    @classmethod
    def mean(cls, steps: Sequence["Step"]) -> "Step":
        return cls(*map(fmean, zip(*steps[1:], strict=True)))

    def __str__(self) -> str:
        sampling = f"sampling {self.turns:.0f} turns takes {self.sampling:.3f} s"
        return f"{self.seconds:.3f} s a step; {sampling} ({self.sampling / self.seconds:.0%})"


def time_ours(recipe: Recipe, out: Path) -> tuple[Step, list[str]]:
    """Also returns the tasks that it played, in order."""
    lines = run(recipe, out).metrics
    steps = [
        Step(each["seconds"], each["sample_seconds"], each["turns"] * each["episodes"]) for each in lines
    ]
    return Step.mean(steps), [str(each.task_id) for each in Store(out / "episodes") if each.repeat == 0]


def time_trl(recipe: Recipe, out: Path, tasks: Sequence[str], micro_batch: int, threads: int) -> Step:
    rollouts = EnvRollouts(recipe.training_env.name, env_settings=recipe.env_settings)
    dataset, episodes = rollouts.dataset(), recipe.tasks * recipe.group
    rows = {prompt.partition("/")[2]: row for row, prompt in enumerate(dataset["prompt"])}
    sampled: list[tuple[float, int]] = []
    ends = [time.monotonic()]

    def play(prompts: Sequence[str], trainer: GRPOTrainer) -> dict[str, list[Any]]:
        started = time.monotonic()
        with _threads(1):  # as in ours, since more slow a tiny model's sampling
            played = rollouts(prompts, trainer)
        sampled.append((time.monotonic() - started, sum(len(each.turns) for each in played["episode"])))
        return played

    class Timer(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.monotonic())

    config = GRPOConfig(
        str(out),
        max_steps=recipe.steps,
        num_generations=recipe.group,
        per_device_train_batch_size=min(micro_batch, episodes),
        gradient_accumulation_steps=max(1, episodes // micro_batch),
        max_completion_length=recipe.max_new_tokens,
        learning_rate=recipe.lr,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        bf16=False,
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        load_model(recipe.model),
        reward_funcs=rollouts.success,
        args=config,
        train_dataset=dataset.select([rows[task] for task in tasks]),
        processing_class=load_tokenizer(recipe.model),
        rollout_func=play,
        callbacks=[Timer()],
    )
    with closing(rollouts), _threads(threads), redirect_stdout(StringIO()):
        trainer.train()
    return Step.mean([Step(ends[n + 1] - ends[n], *each) for n, each in enumerate(sampled)])


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def main(
    env: Literal["helpdesk", "alfworld"],
    *,
    model: Path | None = None,
    data_dir: Path | None = None,
    steps: int = 11,
    tasks: int | None = None,
    max_steps: int | None = None,
    trl: bool = True,
    sweep: bool = False,
) -> None:
    """Time both sides. Without --model, a warm start makes one. --sweep tries TRL's other settings too."""
    name, keys = _RECIPES[env]
    keys = keys | _GRPO | {"steps": steps, "tasks": tasks or keys["tasks"]}
    keys |= {"env_settings.data_dir": str(data_dir)} if data_dir else {}
    keys |= {"env_settings.max_steps": max_steps} if max_steps else {}
    with tempfile.TemporaryDirectory() as scratch:
        model = model or make_warm_start(load_recipe(name, keys), Path(scratch, "start"))
        recipe = load_recipe(name, keys | {"model": str(model)})
        ours, played = time_ours(recipe, Path(scratch, "ours"))
        print(f"cope train: {ours}")
        if not trl:
            return
        theirs = []
        for size, threads in _TRL[env][: None if sweep else 1]:
            theirs.append(time_trl(recipe, Path(scratch, "trl"), played, size, threads))
            print(f"GRPOTrainer, micro-batches of {size} on {threads} threads: {theirs[-1]}")
    best = min(theirs)
    apart = (best.seconds - best.sampling) / (ours.seconds - ours.sampling)
    print(f"{best.seconds / ours.seconds:.2f}× as fast, and {apart:.2f}× without sampling")


if __name__ == "__main__":
    constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer that is made
    cyclopts.run(main)
