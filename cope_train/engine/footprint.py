"""How much memory a run takes on each device, from its model's shapes alone.

The weights, gradients and optimizer state are exact. What a pass holds is approximate.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from transformers import Conv1D, PreTrainedModel

from cope_data._util.errors import InputError
from cope_train.engine.models import context_length
from cope_train.tree.forward import logits_in_a_chunk

_SAVED = 1.3  # activations kept for the backward pass, over the inputs and outputs of a layer's matrices
_IN_FLIGHT = 0.5  # the same for those that live only while a layer runs, forward or backward
_VLLM_WORKSPACE = 3e9  # its activations and CUDA graphs, and the margin that it is told to leave
_FUSED = (".qkv_proj.weight", ".c_attn.weight", ".query_key_value.weight")


class ModelSize(NamedTuple):
    """All are counts of numbers, not bytes."""

    parameters: int
    in_language_model: int
    embeddings: int
    """With the head, if that is not tied to them."""
    layers: int
    hidden: int
    features: int
    """The inputs and outputs of all layers' matrices, which is also the size of LoRA at rank 1."""
    active_features: int
    """Those that one token passes through, which in a mixture of experts are fewer."""
    cached: int
    """A token's keys and values."""
    cached_for_good: int
    """Those in the layers with no sliding window. vLLM drops the others, and the hf sampler does not."""
    context: int | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """The model may be on the meta device."""
        config, decoder = model.config.get_text_config(), model.get_decoder()
        tables = {module.weight for module in decoder.modules() if isinstance(module, torch.nn.Embedding)}
        if (head := model.get_output_embeddings()) is None:
            raise InputError(
                f"{type(model).__name__} has no language model head of its own to train or score."
            )
        tables.add(head.weight)
        inner = [weights.shape for weights in decoder.parameters() if weights not in tables]
        linear = (module for module in decoder.modules() if isinstance(module, torch.nn.Linear | Conv1D))
        dense = sum(sum(module.weight.shape) for module in linear)
        # Experts share one parameter. A convolution's also has three dimensions, of which one is short.
        experts = [shape for shape in inner if len(shape) == 3 and min(shape[1:]) > 8]
        routed = getattr(config, "num_experts_per_tok", None) or 1
        cached = sum(_cached_from(path, weights.shape) for path, weights in decoder.named_parameters())
        windowed = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or [
            "sliding_attention" if windowed else "full_attention"
        ]
        embeddings, full = sum(map(torch.numel, tables)), kinds.count("full_attention")
        return cls(
            parameters=model.num_parameters(),
            in_language_model=embeddings + sum(shape.numel() for shape in inner),
            embeddings=embeddings,
            layers=getattr(config, "num_hidden_layers", 1),
            hidden=model.get_input_embeddings().weight.shape[1],
            features=dense + sum(count * (rows + columns) for count, rows, columns in experts),
            active_features=dense + sum(routed * (rows + columns) for _, rows, columns in experts),
            cached=cached,
            cached_for_good=cached * full // max(1, full + kinds.count("sliding_attention")),
            context=context_length(model),
        )


def _cached_from(path: str, shape: torch.Size) -> int:
    """How many of a token's keys and values these weights account for."""
    if path.endswith(".k_proj.weight"):
        return 2 * shape[0]
    # One matrix may make the queries too, which are as wide as its input.
    return max(shape) - min(shape) if path.endswith(_FUSED) else 0


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """What decides a run's memory, besides its model. Most fields are the settings of the same name."""

    max_tokens: int
    bfloat16: bool
    gpu: bool = True
    ranks: int = 1
    trains: bool = True
    lora_rank: int | None = None
    gradient_checkpointing: bool = False
    kl_coef: float = 0.0
    sampler: Literal["hf", "vllm"] | None = None
    concurrency: int = 0
    max_new_tokens: int = 0
    max_episode_tokens: int | None = None


class Footprint(NamedTuple):
    """Bytes on each device, by what they hold."""

    least: dict[str, float]
    """What the run holds at one time whatever its data, so that it surely cannot do with less."""
    peak: dict[str, float]
    """With a full pass, or with the sampler's episodes at their full length."""


def estimate(size: ModelSize, plan: MemoryPlan) -> Footprint:
    item = 2 if plan.bfloat16 else 4
    copy = item * size.parameters
    context = longest_episode(size, plan)
    episode = context if plan.max_episode_tokens else 0  # with no limit set, few come near the context
    tokens = max(plan.max_tokens, episode)  # a longer episode gets a pass to itself
    layer = item * tokens * size.active_features / size.layers
    logits = 3 * 4 * logits_in_a_chunk(plan.gpu)  # in float32, with their softmax and their gradient
    if not plan.trains:
        held: dict[str, float] = {"weights": copy}
        return Footprint(held, held | {"activations": _IN_FLIGHT * layer + logits})

    trained = plan.lora_rank * size.features if plan.lora_rank else size.in_language_model
    held = {
        "weights": (copy + 4 * trained if plan.lora_rank else 4 * size.parameters) / plan.ranks,
        "optimizer state": 8 * trained / plan.ranks,
        "reference model": copy / plan.ranks if plan.kl_coef and not plan.lora_rank else 0,
    }
    if (plan.sampler == "hf" and plan.ranks > 1) or (plan.sampler == "vllm" and not plan.gpu):
        held["sampler's weights"] = copy
    updating = held | {"gradients": 4 * trained / plan.ranks}

    kept = _SAVED * layer * size.layers
    if plan.gradient_checkpointing:
        stream = item if plan.lora_rank or plan.ranks > 1 else 4  # it has the embeddings' dtype
        kept = stream * tokens * size.hidden * size.layers + _SAVED * layer
    passing = updating | {"activations": kept + _IN_FLIGHT * layer + logits}
    if plan.ranks > 1:  # FSDP gathers the embeddings and two layers, and makes their gradients whole
        gathered = size.embeddings + 2 * (size.in_language_model - size.embeddings) / size.layers
        passing["gathered weights"] = item * gathered * (1 if plan.lora_rank else 2)
    elif plan.bfloat16:
        passing["bfloat16 copies"] = 2 * trained

    least = most = held
    if plan.sampler == "vllm":  # it needs room for one whole context, and fills whatever else is free
        least = held | {"sampler's weights": copy, "KV cache": item * size.cached_for_good * context}
        most = least | {"vLLM's workspace": _VLLM_WORKSPACE}
    elif plan.sampler == "hf":
        cached = plan.concurrency * (episode or plan.max_new_tokens)
        most = held | {"KV cache": item * size.cached * cached}
    return Footprint(max(updating, least, key=total), max(passing, most, key=total))


def longest_episode(size: ModelSize, plan: MemoryPlan) -> int:
    return min(filter(None, (plan.max_episode_tokens, size.context)), default=0)


def total(parts: dict[str, float]) -> float:
    return sum(parts.values())
