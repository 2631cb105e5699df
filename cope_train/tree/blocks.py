"""Attention over a prefix tree, a block of queries at a time, in memory that is linear in the tree.

One mask over the whole tree would cost its size squared, though most pairs of tokens lie on different
branches. So each block meets only the keys that it can see: its own, and the ancestors of its first token.
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from cope_train.tree.prefix_tree import Tree

_SMALLEST_BLOCK, _LARGEST_BLOCK = 64, 512
_BLOCKS_THAT_SHARE = 4


class Softmax(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    dropout: float = 0.0
    softcap: float | None = None
    """Scores pass through `softcap * tanh(score / softcap)`."""
    sinks: Tensor | None = None
    """`[heads]`: one more score for each query, whose weight goes to no value."""

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """All are `[rows, heads, tokens, size]`, but for the additive `mask`: `[..., queries, keys]`."""
        rows, heads, queries, size = query.shape
        if heads > key.shape[1]:  # heads that share keys are stacked, so that none needs a copy
            query = query.reshape(rows, key.shape[1], -1, size)
            mask = mask.tile(heads // key.shape[1], 1) if queries > 1 else mask
        if self.is_plain:
            output = scaled_dot_product_attention(query, key, value, mask, self.dropout, scale=self.scale)
        else:
            scores = (query @ key.mT).float() * self.scale
            if self.softcap is not None:
                scores = self.softcap * (scores / self.softcap).tanh()
            scores = scores + mask
            if self.sinks is not None:
                sinks = self.sinks.repeat_interleave(queries).view(*scores.shape[1:3], 1)
                scores = torch.cat([scores, sinks.expand(rows, -1, -1, -1)], dim=3)
            weights = scores.softmax(dim=3)[..., : key.shape[2]].to(value.dtype)
            output = torch.nn.functional.dropout(weights, self.dropout) @ value
        return output.reshape(rows, heads, queries, -1)


class Block(NamedTuple):
    queries: slice
    keys: Tensor
    """`[keys]`: the nodes that its queries may see."""
    hidden: Tensor
    """`[queries, last keys]`. Every query sees the keys before those, which keeps the masks small."""

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key, value = (_by_head(_by_node(states).index_select(0, self.keys)) for states in (key, value))
        return query[:, :, self.queries], key, value

    def mask(self, like: Tensor) -> Tensor:
        """`[queries, keys]`, to add to the scores."""
        mask = like.new_zeros(len(self.hidden), len(self.keys))
        mask[:, self.seen_by_all :].masked_fill_(self.hidden, -torch.inf)
        return mask

    @property
    def seen_by_all(self) -> int:
        return len(self.keys) - self.hidden.shape[1]


class Mask:
    """Token q sees token k when `k <= q < subtree_end[k]` and it lies fewer than `window` levels deeper."""

    def __init__(self, tree: Tree, window: int, nodes: Tensor | None = None) -> None:
        """`nodes` are those that have a query, in order. By default all do."""
        self.tree, self.window, self._nodes = tree, window, nodes

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        """All are `[1, heads, tokens, head size]`."""
        if query.is_cpu and softmax.is_plain and not softmax.dropout and query.shape[3] == value.shape[3]:
            output: Tensor = _OnCpu.apply(query, key, value, self._cpu_blocks, softmax.scale)  # type: ignore[no-untyped-call]
            return output
        # Recomputed in the backward pass: to keep every block's keys and mask would be quadratic.
        inputs = query, key, value, softmax
        return torch.cat(
            [checkpoint(_one_block, each, *inputs, use_reentrant=False) for each in self._blocks], 2
        )

    @cached_property
    def _blocks(self) -> list[Block]:
        ends, depth, window = self.tree.subtree_end, self.tree.depth, self.window
        horizon, slides = depth + window, window <= int(depth.max())
        every = torch.arange(len(ends), device=ends.device)
        nodes = every if self._nodes is None else self._nodes
        listed, blocks, start = nodes.tolist(), [], 0
        while start < len(listed):
            first = listed[start]
            ancestors = (ends[:first] > first).nonzero()[:, 0]
            # Larger blocks run faster, but each query sees few of the nodes that its block spans.
            span = min(len(ancestors), window) // 4
            size = min(_LARGEST_BLOCK, max(_SMALLEST_BLOCK, span * len(nodes) // len(ends)))
            queries, last = nodes[start : start + size, None], listed[start : start + size][-1]
            seen_by_all = ends[ancestors] > last
            if slides:
                shallowest, deepest = depth[queries].aminmax()
                in_reach = horizon[ancestors] > shallowest
                ancestors, seen_by_all = (
                    ancestors[in_reach],
                    (seen_by_all & (horizon[ancestors] > deepest))[in_reach],
                )
            doubtful = torch.cat([ancestors[~seen_by_all], every[first : last + 1]])
            hidden = (queries < doubtful) | (queries >= ends[doubtful])
            if slides:
                hidden |= depth[queries] >= horizon[doubtful]
            keys = torch.cat([ancestors[seen_by_all], doubtful])
            blocks.append(Block(slice(start, start + size), keys, hidden))
            start += size
        return blocks

    @cached_property
    def _cpu_blocks(self) -> list[Block]:
        """Keys that neighbouring blocks all see, such as a prompt's, move to one later block with no mask."""
        blocks = []
        for start in range(0, len(self._blocks), _BLOCKS_THAT_SHARE):
            group = self._blocks[start : start + _BLOCKS_THAT_SHARE]
            fewest = min(each.seen_by_all for each in group)
            firsts = torch.stack([each.keys[:fewest] for each in group])
            shared = int((firsts == firsts[0]).all(dim=0).cumprod(dim=0).sum())
            blocks += [each._replace(keys=each.keys[shared:]) for each in group]
            if shared:
                queries = slice(group[0].queries.start, group[-1].queries.stop)
                blocks.append(Block(queries, firsts[0, :shared], hidden=torch.empty(0, 0)))
        return blocks


def _one_block(block: Block, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
    return softmax.attend(*block.inputs(query, key, value), block.mask(query))


class _OnCpu(torch.autograd.Function):
    """SDPA's kernel on each block. Its backward needs only the output, so nothing is computed twice."""

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float
    ) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        key, value = (_by_head(_by_node(states).contiguous()) for states in (key, value))
        output = _by_head(query.new_empty(_by_node(query).shape))
        sums = query.new_empty(query.shape[:3], dtype=torch.float32)  # of each query's weights, as logs
        for block in blocks:
            mask = block.mask(query) if block.hidden.numel() else None
            part, part_sums = kernel(*block.inputs(query, key, value), attn_mask=mask, scale=scale)
            if mask is None:  # its queries have met their other keys, so each part counts by its weights
                earlier, earlier_sums = output[:, :, block.queries], sums[:, :, block.queries]
                part = earlier.lerp(part, (part_sums - earlier_sums).sigmoid()[..., None].to(part.dtype))
                part_sums = earlier_sums.logaddexp(part_sums)
            output[:, :, block.queries], sums[:, :, block.queries] = part, part_sums
        context.save_for_backward(query, key, value, output, sums)
        context.blocks, context.scale = blocks, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        query, key, value, output, sums = context.saved_tensors
        of_query = torch.zeros_like(query)
        of_key, of_value = (torch.zeros_like(_by_node(each), dtype=torch.float32) for each in (key, value))
        for block in context.blocks:
            mask = block.mask(query) if block.hidden.numel() else None
            own_gradient, *results = (each[:, :, block.queries] for each in (gradient, output, sums))
            inputs = own_gradient, *block.inputs(query, key, value), *results
            parts = kernel(*inputs, 0.0, False, attn_mask=mask, scale=context.scale)
            of_query[:, :, block.queries] += parts[0]
            of_key.index_add_(0, block.keys, _by_node(parts[1]).float())
            of_value.index_add_(0, block.keys, _by_node(parts[2]).float())
        return of_query, _by_head(of_key), _by_head(of_value), None, None


def _by_node(states: Tensor) -> Tensor:
    """From `[1, heads, nodes, size]` to `[nodes, heads, size]`, whose rows are quickest to gather."""
    return states[0].transpose(0, 1)


def _by_head(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]
