"""`fit` and `train` on Helpdesk, at the device's defaults. Each is also resumed from a copy of its folder."""

import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor

import cope_train
from cope_train.engine.models import load_model, without_progress_bars
from scripts.bench_update.measuring import make_model
from scripts.gpu_checks.checks import COPE, Check, Finding, flat


def checks() -> list[Check]:
    lora = {"lora_rank": 8, "gradient_checkpointing": True}
    return [
        Check("`fit`", fit, COPE),
        Check("`train`", train, COPE),
        Check("`train` with LoRA", partial(train, **lora), (*COPE, "peft")),
        Check("`train` with vLLM", partial(train, sampler="vllm"), (*COPE, "vllm")),
    ]


def fit() -> Finding:
    _, lines, apart = _fitted()
    first, last = (line["imitation_nll"] for line in (lines[0], lines[-1]))
    return Finding.of(
        f"{len(lines)} steps take the loss from {first:.2f} to {last:.2f}. Resumed, {apart:.0e} apart",
        last < first,
        apart < 1e-3,
    )


def train(**keys: Any) -> Finding:
    start = _fitted()[0]
    keys |= {"model": start, "steps": 3, "lr": 1e-4, "kl_coef": 1e-3, "entropy_coef": 1e-3, "eval.every": 0}
    if not torch.cuda.is_available():
        keys |= {"tasks": 2, "group": 2, "max_new_tokens": 2, "env_settings.max_steps": 2}
    with TemporaryDirectory() as folder:
        run = partial(cope_train.train, "helpdesk", **keys)
        lines, apart = _with_resume(run, keys["steps"], start, Path(folder), "model")
    gap = max(line["logprob_gap"] for line in lines)
    return Finding.of(
        f"{len(lines)} steps, with the sampler's log-probabilities {gap:.0e} from the trainer's. "
        f"Resumed, {apart:.0e} apart",
        gap < 0.05,
        apart < 0.02,
    )


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory()


@cache
def _fitted() -> tuple[Path, list[dict[str, Any]], float]:
    """A model that has been taught Helpdesk, and `_with_resume`'s results for it."""
    import cope_data
    import cope_envs
    from cope_data.forecast import Wording
    from cope_train.tiny.tiny_model import train_tokenizer

    folder = Path(_scratch().name)
    steps, tasks, width = (150, 400, 256) if torch.cuda.is_available() else (3, 8, 32)
    cope_envs.collect("helpdesk", "expert:0.3", folder / "episodes", tasks=tasks)
    cope_data.build(folder / "episodes", folder / "dataset", val_fraction=0)
    tokenizer = train_tokenizer(list(cope_data.Store(folder / "episodes")), Wording.asking_for(3, "list"))
    model = make_model("small", None, torch.float32, hidden_size=width, vocab_size=len(tokenizer))
    with without_progress_bars():
        model.save_pretrained(start := folder / "start")
    tokenizer.save_pretrained(start)
    run = partial(cope_train.fit, folder / "dataset", start, steps=steps, lr=3e-3)
    return folder / "whole", *_with_resume(run, steps, start, folder, ".")


def _with_resume(
    run: Callable[..., Any], steps: int, start: Path, folder: Path, model: str
) -> tuple[list[dict[str, Any]], float]:
    """A run's metrics, and how far from it one resumed for the last step ends, over how far it moved."""
    from cope_train.engine.run_folder import RunFolder
    from cope_train.engine.trainer import Trainer

    whole, killed, step = folder / "whole", folder / "killed", Trainer.step

    def step_and_copy(*arguments: Any) -> float:
        if any(whole.glob("checkpoints/step-*")):
            shutil.copytree(whole, killed, dirs_exist_ok=True)
        return step(*arguments)

    with patch.object(Trainer, "step", step_and_copy):
        lines = run(out=whole, save_every=steps - 1).metrics
    with patch.object(RunFolder, "write_line", autospec=True, side_effect=RunFolder.write_line) as written:
        run(out=killed, save_every=steps - 1)
    if written.call_count != 1:
        raise RuntimeError(f"The resumed run took {written.call_count} steps, where one was left.")
    moved, resumed = (_change(each / model, start) for each in (whole, killed))
    return lines, float((resumed - moved).norm() / moved.norm())


def _change(model: Path, start: Path) -> Tensor:
    """For LoRA, the factors that began at zero, since the merged weights may be rounded."""
    if (adapter := model / "adapter/adapter_model.safetensors").exists():
        return flat(each for name, each in load_file(adapter).items() if "lora_B" in name)
    first, last = (flat(load_model(each, "cpu").state_dict().values()) for each in (start, model))
    return last - first
