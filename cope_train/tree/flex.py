"""A prefix tree's mask for FlexAttention, made from its blocks' extremes and so never dense."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from cope_train.tree.blocks import Softmax
from cope_train.tree.prefix_tree import Tree

_BLOCK = 128


def block_mask(tree: Tree, window: int) -> BlockMask:
    """Token q sees token k when `k <= q < subtree_end[k]` and it lies fewer than `window` levels deeper."""
    length = len(tree)
    ends, depth = (  # no query sees the padding
        torch.nn.functional.pad(each, (0, -length % _BLOCK)).int() for each in (tree.subtree_end, tree.depth)
    )
    horizon = depth + window  # a tensor, so that one kernel serves every window
    earliest, latest = ends.view(-1, _BLOCK).aminmax(dim=1)  # [blocks]
    shallowest, deepest = depth.view(-1, _BLOCK).aminmax(dim=1)
    starts = torch.arange(0, length, _BLOCK, device=ends.device)
    first_query = starts[:, None]
    # Both are [query blocks, key blocks].
    some = (starts <= first_query) & (first_query < latest) & (shallowest[:, None] < deepest + window)
    whole = (
        (starts < first_query) & (first_query + _BLOCK <= earliest) & (deepest[:, None] < shallowest + window)
    )

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (depth[query] < horizon[key])

    return BlockMask.from_kv_blocks(
        *_listed(some & ~whole),
        *_listed(whole),
        BLOCK_SIZE=_BLOCK,
        mask_mod=sees,
        seq_lengths=(length, length),
    )


def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, softmax: Softmax) -> Tensor:
    """All are `[1, heads, tokens, head size]`. FlexAttention has no dropout."""
    options = {"block_mask": mask, "scale": softmax.scale, "enable_gqa": True}
    if softmax.softcap is not None:
        cap = torch.full((), softmax.softcap, device=query.device)
        options["score_mod"] = lambda score, batch, head, q, k: cap * (score / cap).tanh()
    if softmax.sinks is None:
        output: Tensor = _compiled()(query, key, value, **options)
        return output
    output, extra = _compiled()(query, key, value, **options, return_aux=AuxRequest(lse=True))
    left_by_sinks: Tensor = (extra.lse - softmax.sinks[:, None]).sigmoid()
    return torch.mul(output, left_by_sinks[..., None]).to(query.dtype)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks it has, and their indices first."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(dim=1).int()[None, None], order.int()[None, None]


@cache
def _compiled() -> Callable[..., Any]:
    kernel: Callable[..., Any] = torch.compile(flex_attention, dynamic=True)

    def for_any_length(*inputs: Tensor, **options: Any) -> Any:
        # With duck shapes, a kernel first used on whole blocks would serve only those. Past the limit,
        # which each precision and kind of layer counts toward, attention would silently become dense.
        with shapes.patch(use_duck_shape=False), torch._dynamo.config.patch(recompile_limit=64):  # type: ignore[attr-defined]
            return kernel(*inputs, **options)

    return for_any_length
