"""Attention over a prefix tree, as an implementation that transformers' models can be switched to.

A model asks transformers for a mask for each kind of layer, with that kind's window, and hands each layer
its own. While a tree runs, it is given the tree's masks instead, so no family needs code of its own.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from cope_train.tree import blocks, flex
from cope_train.tree.prefix_tree import Tree

REPLACEABLE = ("sdpa", "eager")
_PREFIX = "cope_tree_"

Attend = Callable[[Tensor, Tensor, Tensor, blocks.Softmax], Tensor]
"""In place of a mask: from a layer's queries, keys and values to `[1, tokens, heads, head size]`."""

_TreeMask = blocks.Mask | BlockMask | Attend
_mask_for_window: ContextVar[Callable[[int | None], _TreeMask] | None] = ContextVar("masks", default=None)


def own_implementation(decoder: PreTrainedModel) -> str:
    """The attention that serves the model's ordinary calls."""
    return str(decoder.config._attn_implementation).removeprefix(_PREFIX)


def install(decoder: PreTrainedModel) -> None:
    """It stays installed, since gradient checkpointing runs the layers again after a pass has returned."""
    decoder.set_attn_implementation(_PREFIX + own_implementation(decoder))


def uninstall(decoder: PreTrainedModel) -> None:
    decoder.set_attn_implementation(own_implementation(decoder))


@contextmanager
def borrowed(model: PreTrainedModel) -> Iterator[Callable[[Tensor], Tensor]]:
    """For a model that is someone else's: on leaving, it has the attention that it had.

    Pass each result of a tree through the function given. Ours is then back for the length of a backward
    pass through it, in which gradient checkpointing runs the layers again.
    """
    decoder = model.get_decoder()

    def is_installed() -> bool:
        return str(model.config.get_text_config()._attn_implementation).startswith(_PREFIX)

    def install_until_backward_ends(gradient: Tensor) -> None:
        if not is_installed():
            install(decoder)
            torch.autograd.Variable._execution_engine.queue_callback(partial(uninstall, decoder))

    def also_in_backward(result: Tensor) -> Tensor:
        if is_installed() and result.requires_grad:
            result.register_hook(install_until_backward_ends)
        return result

    was_installed = is_installed()
    try:
        yield also_in_backward
    finally:
        if is_installed() and not was_installed:
            uninstall(decoder)


def over(tree: Tree, *, with_flex: bool) -> AbstractContextManager[None]:
    """Inside, a model that has our attention takes its input to be this tree's nodes."""
    make: Callable[[Tree, int], _TreeMask] = flex.block_mask if with_flex else blocks.Mask
    return with_masks(lambda window: make(tree, window or len(tree)))


@contextmanager
def with_masks(for_window: Callable[[int | None], _TreeMask]) -> Iterator[None]:
    token = _mask_for_window.set(cache(for_window))
    try:
        yield
    finally:
        _mask_for_window.reset(token)


def _mask(ordinary: Callable[..., Tensor | None], **kwargs: Any) -> _TreeMask | Tensor | None:
    if (for_window := _mask_for_window.get()) is None:
        # Gemma 4 drops queries before layers that share keys, and checks for a mask only under "sdpa".
        if getattr(kwargs.get("config"), "num_kv_shared_layers", 0):
            kwargs["allow_is_causal_skip"] = False
        return ordinary(**kwargs)
    if kwargs.get("use_vmap"):  # how transformers marks a mask with a rule of the model's own
        raise ValueError("A prefix tree has only causal and sliding-window masks.")
    return for_window(kwargs.get("local_size"))


def _attend(
    ordinary: Callable[..., tuple[Tensor, Tensor | None]],
    module: torch.nn.Module,
    query: Tensor,  # [batch, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: _TreeMask | Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    if attention_mask is None or isinstance(attention_mask, Tensor):  # an ordinary call
        return ordinary(module, query, key, value, attention_mask, **kwargs)
    # Under autocast, rotary embeddings leave queries and keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    softmax = blocks.Softmax(
        scale=kwargs.get("scaling") or query.shape[3] ** -0.5,
        dropout=kwargs.get("dropout", 0.0),
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
    )
    if callable(attention_mask):
        return attention_mask(query, key, value, softmax), None
    if isinstance(attention_mask, BlockMask):
        output = flex.attend(query, key, value, attention_mask, softmax)
    else:
        output = attention_mask.attend(query, key, value, softmax)
    return output.transpose(1, 2).contiguous(), None


def _own_eager(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Each family defines its eager attention beside its layers."""
    return sys.modules[module.forward.__module__].eager_attention_forward(module, *args, **kwargs)


AttentionInterface.register(_PREFIX + "sdpa", partial(_attend, sdpa_attention_forward))
AttentionInterface.register(_PREFIX + "eager", partial(_attend, _own_eager))
AttentionMaskInterface.register(_PREFIX + "sdpa", partial(_mask, sdpa_mask))
AttentionMaskInterface.register(_PREFIX + "eager", partial(_mask, eager_mask))
