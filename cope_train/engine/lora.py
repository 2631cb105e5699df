"""Which of a model's weights are trained: those of its language model, or LoRA adapters on them."""

import copy
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from cope_data._util.errors import InputError
from cope_data._util.files import StrPath
from cope_train.engine.models import is_multimodal, load_for_inference, load_model, use_bfloat16
from cope_train.engine.ranks import Ranks
from cope_train.engine.settings import TrainerSettings

# Their kernels read `out_proj.weight` without calling the layer, so peft refuses to adapt it.
_MAMBA_FAMILIES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def load_for_training(name: StrPath, settings: TrainerSettings, ranks: Ranks) -> PreTrainedModel:
    """In float32, unless LoRA leaves its weights frozen. Several ranks shard it from main memory."""
    device = ranks.device if ranks.count == 1 else "cpu"
    if settings.lora_rank:
        return load_for_inference(name, device, use_bfloat16(ranks.device, settings.bfloat16))
    return load_model(name, device)


def prepare(model: PreTrainedModel, lora_rank: int | None, gradient_checkpointing: bool) -> Any:
    """Ready a model for training, in place. With LoRA, return the wrapper that can save the adapters."""
    if getattr(model, "is_quantized", False):
        raise InputError(
            f"{model.name_or_path} is quantized, which cannot be trained. Give an unquantized copy."
        )
    if is_multimodal(model):  # text alone gives the rest no gradient
        model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
    adapted = _add_lora(model, lora_rank) if lora_rank else None
    if gradient_checkpointing:
        # transformers renamed this within the versions that we support.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return adapted


def without_adapter(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Inside, the model is the one that training started from."""
    from peft.helpers import rescale_adapter_scale

    # Not `disable_adapter`, which also changes the weights that FSDP takes to be in training.
    context: AbstractContextManager[None] = rescale_adapter_scale(model, 0)
    return context


def weight_change(layer: Any, whole: Callable[[Tensor], Tensor]) -> Tensor:
    """What one of peft's layers adds to its weight. `whole` gathers the factors, which may be sharded."""
    gathered = copy.copy(layer)
    for factor in ("lora_A", "lora_B"):
        vars(gathered)[factor] = {
            "default": SimpleNamespace(weight=whole(getattr(layer, factor).default.weight))
        }
    vars(gathered)["get_param"] = lambda: gathered.lora_A["default"].weight  # whose dtype an expert's takes
    change: Tensor = gathered.get_delta_weight("default")
    return change


def _add_lora(model: PreTrainedModel, rank: int) -> Any:
    import peft

    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules="|".join(_not_adapted(model)) or None,
        target_parameters=_fused_experts(model) or None,
        task_type="CAUSAL_LM",
    )
    adapted = peft.get_peft_model(model, config)
    for layer in model.modules() if model.dtype == torch.bfloat16 else ():
        if hasattr(layer, "lora_A"):  # each would keep a copy of its input, cast to float32 and back
            layer.cast_input_dtype_enabled = False
    return adapted


def _fused_experts(model: PreTrainedModel) -> list[str]:
    """A layer's experts share one `[experts, rows, columns]` parameter, and so are no linear modules."""
    return sorted(
        {
            f"{path.rpartition('.')[2]}.{name}"
            for path, module in model.get_decoder().named_modules()
            for name, weights in module.named_parameters(recurse=False)
            if weights.ndim == 3 and "Experts" in type(module).__name__
        }
    )


def _not_adapted(model: PreTrainedModel) -> list[str]:
    """Patterns for the linear modules to leave alone."""
    decoder = model.get_decoder()
    # Some routers are linear modules that return more than their product.
    leaves = {
        path.rpartition(".")[2]
        for path, module in decoder.named_modules()
        if isinstance(module, torch.nn.Linear) and "Router" in type(module).__name__
    }
    if model.config.model_type in _MAMBA_FAMILIES:
        leaves.add("out_proj")
    patterns = [rf".*\.{leaf}" for leaf in sorted(leaves)]
    if is_multimodal(model):
        inside = next(path for path, module in model.named_modules() if module is decoder)
        patterns.append(rf"(?!{re.escape(inside)}\.).*")
    return patterns
