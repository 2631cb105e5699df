"""Refusing a run that cannot fit in memory, and naming the settings with which it would."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace

import proclimits
import psutil
import torch
from accelerate.utils import get_cpu_distributed_information

from cope_data._util.errors import CopeError
from cope_data._util.files import StrPath
from cope_data._util.progress import log
from cope_train.engine.footprint import MemoryPlan, ModelSize, estimate, longest_episode, total
from cope_train.engine.models import TINY, empty_model, use_bfloat16
from cope_train.engine.ranks import Ranks
from cope_train.engine.settings import ComputeSettings, TrainerSettings

_HEADROOM = 0.85  # advice leaves the rest for the estimate's error, and for fragmentation
_SMALLEST_PASS, _LORA_RANK, _MOST_RANKS = 2048, 32, 64
_NOTES = {
    "lora_rank": "LoRA wants about ten times the learning rate",
    "max_episode_tokens": "A longer episode is cut short",
}


class NotEnoughMemoryError(CopeError, MemoryError):
    """A run cannot fit, or did not."""


@contextmanager
def within_memory(model: StrPath, settings: ComputeSettings, ranks: Ranks) -> Iterator[None]:
    """Check a run from its model's config before the block, and explain it if memory runs out inside."""
    with ranks.together():
        budget = None if model == TINY else _Budget(model, settings, ranks)
        if budget and settings.check_memory:
            budget.check()
    try:
        yield
    except Exception as error:
        if budget and (_is_out_of_memory(error) or _is_out_of_memory(error.__cause__)):
            raise budget.exceeded() from error
        raise


def device_memory(device: torch.device, ranks: int = 1) -> float:
    """The bytes that one rank can have: what other programs leave of a GPU, or its share of main memory."""
    if device.type != "cuda":
        return main_memory() / _local(ranks)
    index = torch.cuda.current_device() if device.index is None else device.index
    free, whole = torch.cuda.mem_get_info(index)
    allowed = whole * torch.cuda.get_per_process_memory_fraction(index)
    return min(free + torch.cuda.memory_reserved(index), allowed)


def free_share(device: torch.device) -> float:
    """How much of the device's memory is free now, once PyTorch has given back what it only keeps cached."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, whole = torch.cuda.mem_get_info(device)
        return free / whole
    if container := proclimits.get_memory_budget():
        return 1 - container.used_ratio
    return 1 - float(psutil.virtual_memory().percent) / 100


def main_memory() -> float:
    """With swap, and within a container's limit. What is in use counts too, since it may yet be freed."""
    container = proclimits.get_memory_budget()
    return float(
        (container.limit if container else psutil.virtual_memory().total) + psutil.swap_memory().total
    )


class _Budget:
    def __init__(self, name: StrPath, settings: ComputeSettings, ranks: Ranks) -> None:
        model = empty_model(name)
        self._name, self._size = name, ModelSize.of(model)
        self._quantized = hasattr(model.config, "quantization_config")
        self._plan = _plan(settings, ranks)
        self._episode_key = "max_episode_tokens"
        vllm = getattr(settings, "vllm", {}) if self._plan.sampler == "vllm" else {}
        if isinstance(length := vllm.get("max_model_len"), int) and length > 0:  # it takes the place of ours
            self._plan = replace(self._plan, max_episode_tokens=length)
            self._episode_key = "vllm.max_model_len"
        self._footprint = estimate(self._size, self._plan)
        self._room = device_memory(ranks.device, ranks.count)
        self._place = "the GPU" if self._plan.gpu else "main memory"
        if ranks.count > 1:
            self._place = "each GPU" if self._plan.gpu else "each process's share of main memory"

    def check(self) -> None:
        if self._quantized:  # its config gives the shapes that it had before
            return
        least, peak = self._footprint
        has = f"{self._place} has {_gb(self._room)}"
        unchecked = f"To try anyway, pass {self._flags({'check_memory': False})}."
        if total(least) > self._room:
            raise NotEnoughMemoryError(
                f"{self._name} cannot fit: this run needs at least {_itemised(least)}, and {has}.\n"
                f"{self._advice(self._room)}\n{unchecked}"
            )
        item = 2 if self._plan.lora_rank and self._plan.bfloat16 else 4
        whole, host = item * self._size.parameters, main_memory()
        if self._plan.trains and whole > host:
            raise NotEnoughMemoryError(
                f"{self._name} could not be saved: that takes {_gb(whole)} of main memory, and there is "
                f"{_gb(host)}. Use a smaller model, or a larger machine.\n{unchecked}"
            )
        if self._plan.trains and not self._plan.lora_rank and whole * _local(self._plan.ranks) > host:
            log.warning(
                f"Each process takes {_gb(whole)} of main memory to load the model, and all have {_gb(host)}."
            )
        if total(peak) > self._room:
            log.warning(
                f"With enough long episodes this run needs about {_itemised(peak)}, and {has}.\n"
                f"{self._advice(self._room)}"
            )

    def exceeded(self) -> NotEnoughMemoryError:
        peak = self._footprint.peak
        # If the estimate was too low, advice that it merely allows would fail again.
        advice = self._advice(min(self._room, total(peak)))
        return NotEnoughMemoryError(
            f"Ran out of memory: {self._place} had {_gb(self._room)}, and the estimate for this run was "
            f"{_itemised(peak)}.\n{advice}"
        )

    def _advice(self, room: float) -> str:
        lines = []
        for plan in plans_that_fit(self._size, self._plan, _HEADROOM * room):
            changes = {key: value for key, value in asdict(plan).items() if value != getattr(self._plan, key)}
            devices = f"{plan.ranks} GPUs (torchrun or accelerate launch)" if changes.pop("ranks", 0) else ""
            note = "".join(f". {words}" for key, words in _NOTES.items() if key in changes)
            if "max_episode_tokens" in changes:
                changes[self._episode_key] = changes.pop("max_episode_tokens")
            how = " and ".join(filter(None, (devices, self._flags(changes))))
            lines.append(f"\n  {how}: about {_gb(total(estimate(self._size, plan).peak))}{note}")
        return (
            "It would fit with any of:" + "".join(lines) if lines else "Use a smaller model, or more memory."
        )

    def _flags(self, settings: dict[str, int]) -> str:
        """As they are typed after `train`, which alone has a sampler, or after `fit` or `score`."""
        if self._plan.sampler:
            return " ".join(f"--set {key}={str(value).lower()}" for key, value in settings.items())
        words = (
            f"--{'no-' if value is False else ''}{key}{'' if isinstance(value, bool) else f' {value}'}"
            for key, value in settings.items()
        )
        return " ".join(words).replace("_", "-")


def plans_that_fit(size: ModelSize, plan: MemoryPlan, room: float) -> list[MemoryPlan]:
    """The least change that fits on these devices, the least with LoRA, and the least with more GPUs."""
    ways = [_coarser(size, plan)]
    if plan.trains and not plan.lora_rank:
        ways.append(_coarser(size, replace(plan, lora_rank=_LORA_RANK)))
    if plan.trains and plan.gpu:
        counts = (plan.ranks << doublings for doublings in range(1, _MOST_RANKS.bit_length()))
        ways.append([replace(plan, ranks=count) for count in counts if count <= _MOST_RANKS])
    fitting = (
        (each for start in way for each in _leaner(start) if total(estimate(size, each).peak) <= room)
        for way in ways
    )
    return [first for each in fitting if (first := next(each, None))]


def _coarser(size: ModelSize, plan: MemoryPlan) -> list[MemoryPlan]:
    """The plan, and then those that change the result: bfloat16, and ever shorter episodes."""
    plans = [plan] if plan.gpu else [plan, replace(plan, bfloat16=True)]  # a GPU that has it uses it unasked
    length = longest_episode(size, plan) if plan.sampler else 0
    while (length := length // 2) >= _SMALLEST_PASS:
        plans.append(replace(plans[-1], max_episode_tokens=length))
    return plans


def _leaner(plan: MemoryPlan) -> Iterator[MemoryPlan]:
    """The plan, and then ever leaner ones that give the same result more slowly."""
    passes = [plan, replace(plan, gradient_checkpointing=plan.trains)]
    while (half := passes[-1].max_tokens // 2) >= _SMALLEST_PASS:
        passes.append(replace(passes[-1], max_tokens=half))
    yield from passes
    for halvings in range(1, plan.concurrency.bit_length() if plan.sampler == "hf" else 0):
        yield from (replace(each, concurrency=plan.concurrency >> halvings) for each in passes)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Only PyTorch's own allocator for GPUs has an error type for it."""
    signs = ("DefaultCPUAllocator", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _local(ranks: int) -> int:
    """How many of them are on this machine."""
    return min(ranks, int(get_cpu_distributed_information().local_world_size))


def _plan(settings: ComputeSettings, ranks: Ranks) -> MemoryPlan:
    given = asdict(settings)
    values = {field.name: given[field.name] for field in fields(MemoryPlan) if field.name in given}
    episodes = math.ceil(given.get("tasks", 0) * given.get("group", 0) / ranks.count)
    values |= {
        "bfloat16": use_bfloat16(ranks.device, settings.bfloat16),
        "gpu": ranks.device.type == "cuda",
        "ranks": ranks.count,
        "trains": isinstance(settings, TrainerSettings),
        "concurrency": min(episodes, given.get("concurrency") or episodes),
    }
    return MemoryPlan(**values)


def _itemised(parts: dict[str, float]) -> str:
    listed = ", ".join(
        f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size > total(parts) / 200
    )
    return f"{_gb(total(parts))} ({listed})"


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
