"""The gradient, speed and memory of a pass over a prefix tree. They need only torch and transformers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from cope_train.engine.lora import prepare
from cope_train.engine.models import best_device, mixed_precision, use_bfloat16
from cope_train.tree.forward import Forward
from scripts.bench_update.measuring import make_model, update
from scripts.bench_update.workloads import HOUSEHOLD, TOOLS, Shape
from scripts.gpu_checks.checks import Check, Finding, flat

_WINDOWS: dict[str, Any] = {"attn_implementation": "eager", "head_dim": 64, "sliding_window": 300}
_WINDOWS |= {"vocab_size": 256, "initializer_range": 0.1}
_ATTENTIONS: dict[str, dict[str, Any]] = {
    "Qwen2.5-7B's heads": {},
    "Gemma 2's window and cap": _WINDOWS | {"model_type": "gemma2", "attn_logit_softcapping": 0.5},
    "gpt-oss's sinks": _WINDOWS | {"model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 2},
}
_LONG = Shape(1, 1, steps=103, prompt=464, turn=80, observation=256, request=25, target=60)


def checks() -> list[Check]:
    return [
        *(Check(f"gradient: {name}", partial(gradient, changes)) for name, changes in _ATTENTIONS.items()),
        Check("speed: `household`", partial(speed, HOUSEHOLD)),
        Check("speed: `tools`", partial(speed, TOOLS)),
        Check("memory: a long episode", memory),
    ]


def gradient(changes: dict[str, Any]) -> Finding:
    """As relative distances from the gradient of separate sequences, in float32, by the model's own code."""
    name = "qwen-7b" if torch.cuda.is_available() and not changes else "small"
    model = make_model(name, 2, torch.float32, **changes)
    prepare(model.train(), None, gradient_checkpointing=True)
    shape = _for_device(HOUSEHOLD._replace(episodes=2, successes=1, steps=6))
    exact = _gradient(model, shape, per_sample=True, bfloat16=False)
    tree, rounded_tree, rounded = (
        float((_gradient(model, shape, per_sample, bfloat16) - exact).norm() / exact.norm())
        for per_sample, bfloat16 in ((False, False), (False, True), (True, True))
    )
    with torch.compiler.set_stance("fail_on_recompile"):  # new lengths must compile nothing
        for steps in range(shape.steps + 1, 2 * shape.steps):
            _gradient(model, shape._replace(steps=steps), per_sample=False, bfloat16=True)
    return Finding.of(
        f"{tree:.0e} in float32. In bfloat16 {rounded_tree:.2%}, where per-sample has {rounded:.2%}",
        tree < 1e-4,
        rounded_tree < 2 * rounded,
    )


def speed(shape: Shape) -> Finding:
    """Four layers stand for the 28, which would take minutes per sample."""
    model, group = _large_model(layers=4), _for_device(shape).group()
    apart, tree = (update(way, model, group, budget=32_768) for way in ("per-sample", "tree"))
    fewer, faster = (apart[key] / tree[key] for key in ("tokens", "seconds"))
    return Finding(
        f"{tree['seconds']:.1f} s against {apart['seconds']:.1f} s per sample: {faster:.1f}× on {fewer:.1f}× "
        f"fewer tokens, or {faster / fewer:.0%}, with {model.config.num_hidden_layers} layers",
        "ok" if faster / fewer >= 0.85 else "under target",
    )


def memory() -> Finding:
    """One successful episode with all its forecasts in one tree, against one of half the length."""
    model, shape = _large_model(layers=28), _for_device(_LONG)
    groups = [shape._replace(steps=steps).group() for steps in (shape.steps // 2, shape.steps)]
    half, whole = (update("tree", model, group, budget=1 << 20) for group in groups)
    weights = model.get_memory_footprint() / 1e9
    return Finding.of(
        f"{groups[1][0].turns[-1].length:,} tokens, {whole['tokens']:,} with forecasts: "
        f"{whole['gb']:.1f} GB and {whole['seconds']:.1f} s. Half as long: {half['gb']:.1f} GB",
        whole["gb"] - weights < 2.2 * (half["gb"] - weights),  # it grows no faster than the tokens
    )


def _gradient(model: PreTrainedModel, shape: Shape, per_sample: bool, bfloat16: bool) -> Tensor:
    forward = Forward(model, per_sample=per_sample, flex=True)
    if forward.per_sample != per_sample:
        raise RuntimeError("The model was refused a tree.")
    branches = [each for episode in shape.group(model.config.vocab_size) for part in episode for each in part]
    model.zero_grad()
    for batch in forward.pack(branches, 1 << 20):
        with mixed_precision(model.device, bfloat16):
            _, logprobs = forward.run(batch)
        logprobs.sum().backward()
    return flat(each.grad for each in model.parameters())


def _large_model(layers: int) -> PreTrainedModel:
    """Qwen2.5-7B's shape with gradient checkpointing, and fewer layers on a card of under 80 GB."""
    if not torch.cuda.is_available():
        return make_model("small", None, torch.float32)
    layers = max(1, min(layers, int((torch.cuda.mem_get_info()[0] / 1e9 - 14) / 2)))
    model = make_model("qwen-7b", layers, torch.bfloat16 if use_bfloat16(best_device()) else torch.float16)
    prepare(model, None, gradient_checkpointing=True)
    return model


def _for_device(shape: Shape) -> Shape:
    """Without a GPU, it has two steps and a short prompt."""
    return (
        shape if torch.cuda.is_available() else shape._replace(episodes=2, successes=1, steps=2, prompt=300)
    )
