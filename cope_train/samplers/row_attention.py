"""Attention from a packed sequence of new tokens to the rows of a KV cache that they continue."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cope_train.tree.blocks import Softmax

_MOST_COPIED = 1 << 17
"""About how many of the cache's tokens a block may copy."""


class Packed(NamedTuple):
    """The input of one pass: new tokens of some rows, one after another."""

    tokens: Tensor
    positions: Tensor
    places: Mapping[int, range]
    """Where each row's tokens are."""
    lengths: Sequence[int]
    """Of all rows, with their new tokens."""
    store: Callable[[Tensor], Tensor]
    """Takes each layer's keys, then its values: `[tokens, heads, size]`. Returns those of all rows."""

    def attention(self, window: int | None = None) -> "RowAttention":
        return RowAttention(self, window)

    def last_tokens(self) -> tuple["Packed", Tensor]:
        """With only each row's last token, and where those are in this."""
        last = self.tokens.new_tensor([span[-1] for span in self.places.values()])
        places = {row: range(n, n + 1) for n, row in enumerate(self.places)}
        return self._replace(tokens=self.tokens[last], positions=self.positions[last], places=places), last


class _Block(NamedTuple):
    """Rows whose new tokens attend in one call."""

    rows: Tensor | None
    """None for all rows, which need no copy."""
    queries: Tensor
    """`[rows × tokens]`: places in the packed sequence. Padding repeats one of them."""
    mask: Tensor
    """`[rows, 1, tokens, keys]`"""


class RowAttention:
    """Serves all layers of one pass that see the same `window` of tokens, or all of them."""

    def __init__(self, packed: Packed, window: int | None) -> None:
        _, positions, places, lengths, _ = packed
        tensor = partial(indices, device=positions.device)
        # With one token a row, to attend for idle rows too costs less than to copy the rest, unless few.
        in_place = len(positions) == len(places) > len(lengths) // 3
        self._blocks: list[_Block] = []
        unpadded, done = [0] * len(positions), 0
        for rows in [range(len(lengths))] if in_place else _alike(places, max(lengths)):
            spans = [places.get(row, range(0)) for row in rows]
            width = max(map(len, spans))
            for span in spans:
                unpadded[span.start : span.stop] = range(done, done + len(span))
                done += width
            queries = tensor([at for span in spans for at in (*span, *[span.start] * (width - len(span)))])
            keys = torch.arange(max(lengths[row] for row in rows if row in places), device=positions.device)
            own = positions.index_select(0, queries).view(-1, 1, width, 1)
            hidden = (keys > own) | (keys <= own - window) if window else keys > own
            self._blocks.append(_Block(None if in_place else tensor(rows), queries, hidden))
        self._unpadded = tensor(unpadded)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """`query` and the result are `[tokens, heads, size]`, and the others `[rows, heads, keys, size]`."""
        outputs = []
        for number, (rows, queries, mask) in enumerate(self._blocks):
            if mask.dtype != query.dtype:  # only now is it known
                mask = query.new_zeros(mask.shape).masked_fill_(mask, -torch.inf)
                self._blocks[number] = _Block(rows, queries, mask)
            key, value = keys.narrow(2, 0, mask.shape[3]), values.narrow(2, 0, mask.shape[3])
            if rows is not None:
                key, value = key.index_select(0, rows), value.index_select(0, rows)
            own = query.index_select(0, queries).view(-1, mask.shape[2], *query.shape[1:])
            output = softmax.attend(own.transpose(1, 2), key, value, mask)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._unpadded)


def indices(values: Sequence[int], device: torch.device) -> Tensor:
    """Many times as quick as `torch.tensor`."""
    return torch.frombuffer(array("q", values), dtype=torch.long).to(device)


def _alike(places: Mapping[int, range], longest: int) -> list[list[int]]:
    """Rows with about as many new tokens go together, so that at most half of a block is padding."""
    blocks = defaultdict(list)
    for row, span in places.items():
        blocks[len(span).bit_length(), row * longest // _MOST_COPIED].append(row)
    return list(blocks.values())
