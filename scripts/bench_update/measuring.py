"""Models with random weights in real models' shapes, and the time and memory of an update on one."""

import ctypes
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from cope_train.engine.models import best_device
from scripts.bench_update import ways
from scripts.bench_update.workloads import Trajectory

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
MODELS = {
    "small": ("qwen2", (2, 32, 64, 2, 1), 256),
    "smollm2": ("llama", (30, 576, 1536, 9, 3), 49_152),
    "qwen-1.5b": ("qwen2", (28, 1536, 8960, 12, 2), 151_936),
    "qwen-7b": ("qwen2", (28, 3584, 18_944, 28, 4), 152_064),
}


def make_model(name: str, layers: int | None, dtype: torch.dtype, **changes: Any) -> PreTrainedModel:
    """With fewer layers, the vocabulary shrinks in proportion, so the head keeps its share of the work."""
    family, sizes, vocabulary = MODELS[name]
    layers = layers or sizes[0]
    shape: dict[str, Any] = dict(zip(_SIZES, (layers, *sizes[1:]), strict=True))
    vocabulary = vocabulary * layers // sizes[0] // 8 * 8  # a GPU is far slower on an odd size
    shape |= {"model_type": family, "vocab_size": vocabulary}
    shape |= {"tie_word_embeddings": name in ("smollm2", "qwen-1.5b")}
    config = AutoConfig.for_model(**shape | {"max_position_embeddings": 1 << 17} | changes)
    torch.manual_seed(0)
    with best_device():
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


@contextmanager
def measured() -> Iterator[dict[str, float]]:
    """Seconds, and the peak in GB of the GPU's or else the process's memory (Linux only)."""
    if on_gpu := torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    figures: dict[str, float] = {}
    started = time.perf_counter()
    yield figures
    if on_gpu:
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    figures |= {"seconds": time.perf_counter() - started, "gb": peak / 1e9}


def update(way: str, model: PreTrainedModel, group: Sequence[Trajectory], budget: int) -> dict[str, float]:
    """Packing, the passes and the loss. The optimizer's step is the same for every way, and is left out."""
    forward = ways.runner(way, model.train())
    ways.backward(way, forward, [Trajectory(group[0].turns[:3], group[0].forecasts[:3])], budget)  # a warm-up
    model.zero_grad()
    with measured() as figures:
        figures["tokens"] = ways.backward(way, forward, group, budget)
    return figures
