"""Loading models and tokenizers, from a folder or the Hub."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto import modeling_auto
from transformers.utils import logging as transformers_logging

from cope_data._util.errors import CopeError, InputError
from cope_data._util.files import StrPath, as_path

TINY = "tiny"
"""The name that makes `fit` start from scratch."""


class DivergedError(CopeError, FloatingPointError):
    """A model's logits, loss or gradient are not finite."""


def load_tokenizer(name: StrPath) -> PreTrainedTokenizerBase:
    return _load(AutoTokenizer, name)


def load_model(
    name: StrPath, device: torch.device | str | None = None, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """In evaluation mode, and by default on a GPU if there is one. A multimodal model is loaded whole."""
    config = _load(AutoConfig, name)
    auto_class = _auto_class(name, config)
    # Straight onto the device, so that main memory never holds the whole of it.
    options: dict[str, Any] = {"dtype": dtype, "device_map": torch.device(device or best_device())}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # transformers 5.17 would choose SDPA, which drops the cap
    return _load(auto_class, name, **options)


def empty_model(name: StrPath) -> PreTrainedModel:
    """Its shapes, on the meta device. Only the config is read or downloaded."""
    config = _load(AutoConfig, name)
    auto_class = _auto_class(name, config)
    with _explaining_failure(name), torch.device("meta"):
        return auto_class.from_config(config)


def load_for_inference(
    name: StrPath, device: torch.device | str | None = None, bfloat16: bool | None = None
) -> PreTrainedModel:
    """A model that takes no updates needs no float32 weights, so they follow `use_bfloat16`."""
    device = torch.device(device or best_device())
    return load_model(name, device, torch.bfloat16 if use_bfloat16(device, bfloat16) else torch.float32)


def is_multimodal(model: PreTrainedModel) -> bool:
    """Whether it wraps a language model together with others, such as a vision tower."""
    return model.config.get_text_config() is not model.config


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def use_bfloat16(device: torch.device, asked: bool | None = None) -> bool:
    """Unless asked otherwise, compute in bfloat16 on a GPU that has it, and in float32 anywhere else."""
    if asked is not None:
        return asked
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device, bfloat16: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=bfloat16)


def attention_for_any_length() -> AbstractContextManager[None]:
    """Without cuDNN's kernel, which recent GPUs prefer, and which is built anew for each shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def context_length(model: PreTrainedModel, at_most: int | None = None) -> int | None:
    own: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(filter(None, (own, at_most)), default=None)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Silence transformers' bars for reading and writing weights. The Hub's, for downloads, stay."""
    earlier = transformers_logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(earlier)


def _auto_class(name: StrPath, config: PreTrainedConfig) -> Any:
    family = config.model_type
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    multimodal = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(family)
    # transformers gives encoders a causal class too, in which each token would see its own target.
    encoder = family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    if encoder or config.is_encoder_decoder:
        raise InputError(f"{name} is a {family} model. Only decoder-only language models are supported.")
    # The causal class of some multimodal families would drop all but the language model.
    return (
        AutoModelForMultimodalLM
        if multimodal and causal not in (config.architectures or ())
        else AutoModelForCausalLM
    )


def _load(auto_class: Any, name: StrPath, **options: Any) -> Any:
    folder = as_path(name)
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise InputError(f"{folder} holds no model: it has no config.json.")
        name = folder
    elif name == TINY:
        raise InputError(
            "Only `cope fit` and `cope train` make a tiny model. Give the folder that was written."
        )
    with _explaining_failure(name), without_progress_bars():
        return auto_class.from_pretrained(str(name), **options)


@contextmanager
def _explaining_failure(name: StrPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub, safetensors and tokenizers each raise their own
        cause = str(error).strip().partition("\n")[0]
        where = "" if as_path(name).is_dir() else ", which is no folder, from the Hub"
        raise InputError(f"Cannot load {name}{where}: {cause}") from error
