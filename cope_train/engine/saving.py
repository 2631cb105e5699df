"""Plain weights out of a model in training, sharded or not. All ranks call each of these together."""

import re
import shutil
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from cope_train.engine.lora import weight_change
from cope_train.engine.models import is_multimodal, without_progress_bars
from cope_train.engine.ranks import Ranks
from cope_train.engine.sharding import whole

_PROCESSOR_FILES = ["*processor_config.json", "chat_template.json"]


def export_model(
    model: PreTrainedModel, adapted: Any, tokenizer: PreTrainedTokenizerBase, folder: Path, ranks: Ranks
) -> None:
    """Write a trained model. A LoRA adapter is merged into it, and also kept alone in `adapter/`."""
    # Gathered before anything is written, so that a full disk cannot leave the other ranks waiting.
    factors = adapted.named_parameters() if adapted is not None else ()
    adapter = {name: whole(each.detach()).cpu() for name, each in factors if each.requires_grad}
    tensors = chain(plain_weights(model), _saved_buffers(model).items())
    weights = {name: each.cpu() for name, each in tensors if ranks.is_main}
    if not ranks.is_main:
        return
    with without_progress_bars():
        model.save_pretrained(folder, state_dict=weights)
    # As files, since loading a processor takes image and audio libraries that training does not.
    for file in _processor_files(model.name_or_path) if is_multimodal(model) else ():
        shutil.copyfile(file, folder / file.name)
    if adapter:
        adapted.save_pretrained(folder / "adapter", state_dict=adapter, save_embedding_layers=False)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def plain_weights(model: PreTrainedModel, *, untied: bool = False) -> Iterator[tuple[str, Tensor]]:
    """One whole tensor at a time, named and typed as in the model, with any LoRA adapter merged in."""
    adapters = {
        (module.get_base_layer(), getattr(module, "parameter_name", "weight")): module
        for module in model.modules()
        if hasattr(module, "lora_A")
    }
    for name, shard in model.named_parameters(remove_duplicate=not untied):
        if ".lora_" in name:
            continue
        weights = whole(shard.detach())
        owner, _, leaf = name.rpartition(".")
        if adapter := adapters.get((model.get_submodule(owner), leaf)):
            weights = weights + weight_change(adapter, whole)
            if shard.dtype == torch.bfloat16:
                weights = _rounded_at_random(weights.float(), seed=crc32(name.encode()))
        yield name.replace(".base_layer", ""), weights


def checkpoint_weights(model: PreTrainedModel, *, untied: bool) -> Iterator[tuple[str, Tensor]]:
    """As `save_pretrained` would name and lay them out, a layer at a time. `untied` repeats a tied head."""
    tensors = chain(plain_weights(model, untied=untied), _saved_buffers(model).items())
    for _, layer in groupby(tensors, key=lambda named: re.findall(r"\.\d+\.", named[0])[:1]):
        yield from revert_weight_conversion(model, dict(layer)).items()


def _rounded_at_random(weights: Tensor, seed: int) -> Tensor:
    """To bfloat16, without bias. The nearest value is mostly the frozen one, which would undo the adapter."""
    bits = weights.view(torch.int32)
    noise = torch.empty_like(bits).random_(1 << 16, generator=torch.Generator(bits.device).manual_seed(seed))
    return noise.add_(bits).bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


def _saved_buffers(model: PreTrainedModel) -> dict[str, Tensor]:
    """Some belong to a checkpoint, such as the bias that balances a router."""
    saved, buffers = model.state_dict().keys(), model.named_buffers(remove_duplicate=False)
    return {name.replace(".base_layer", ""): each for name, each in buffers if name in saved}


def _processor_files(source: str) -> list[Path]:
    folder = Path(
        source if Path(source).is_dir() else snapshot_download(source, allow_patterns=_PROCESSOR_FILES)
    )
    return [file for pattern in _PROCESSOR_FILES for file in folder.glob(pattern)]
