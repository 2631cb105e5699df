"""A KV cache that lasts from turn to turn.

A pass computes only the tokens that no row has yet, packed into one sequence with no padding. Their keys
and values are written in place, and each token attends to its own row.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, count, pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from cope_train.samplers.lean_decoder import LeanDecoder
from cope_train.samplers.row_attention import Packed, indices
from cope_train.tree import attention
from cope_train.tree.blocks import Softmax
from cope_train.tree.decoder import decode_packed, head_logits
from cope_train.tree.prefix_tree import common_prefix
from cope_train.tree.support import takes_tree

_MOST_PAIRS = 1 << 24
"""A pass's tokens times the longest row's, which bounds its masks and its activations."""


class _Extension(NamedTuple):
    """A row that becomes the first `kept` tokens of the row `source`, and then `tokens`."""

    row: int
    source: int
    kept: int
    tokens: list[int]


class KeyValueCache:
    """An episode's next prompt starts with its last, and a new episode's with another's system prompt."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._most_rows = model, 0
        self._lean: LeanDecoder | None = None
        self.forget()

    def suits(self) -> bool:
        """Ask before each turn: the model may have gained a hook or an adapter. It may get our attention."""
        self._lean = LeanDecoder(self._model) if LeanDecoder.suits(self._model) else None
        return bool(self._lean) or takes_tree(self._model)

    def forget(self) -> None:
        self._rows: list[list[int]] = []
        self._states: dict[int, Tensor] = {}
        """Each layer's keys, then its values: `[rows, heads, tokens, head size]`, with room to grow."""

    def read(self, prompts: Sequence[list[int]], most_rows: int) -> tuple[list[int], Tensor]:
        """Each prompt's row, and the logits of its next token. Forks may raise the rows to `most_rows`."""
        if not self._rows and len(prompts) > 1 and (shared := common_prefix(min(prompts), max(prompts))):
            self.read([prompts[0][:shared]], 1)
        self._most_rows = most_rows
        known = sorted((tokens, row) for row, tokens in enumerate(self._rows))
        matches = [_longest_match(prompt[:-1], known) for prompt in prompts]
        # A row stays where it is if it can. Forks, and rows past the new end, fill the gaps.
        staying = {source: n for n, (_, source) in enumerate(matches) if source < len(prompts)}
        gaps = (row for row in count() if row not in staying)
        rows = [source if staying.get(source) == n else next(gaps) for n, (_, source) in enumerate(matches)]
        self._rows = [list(prompt) for _, prompt in sorted(zip(rows, prompts, strict=True))]
        extensions = [
            _Extension(row, source, kept, prompt[kept:])
            for row, (kept, source), prompt in zip(rows, matches, prompts, strict=True)
        ]
        logits, moves = dict[int, Tensor](), _moves(extensions)
        for part in _in_passes(extensions, max(1, _MOST_PAIRS // max(map(len, prompts)))):
            logits.update(zip((each.row for each in part), self._run(part, moves), strict=True))
            moves = []  # all were made in the first pass, before anything was written over their sources
        return rows, torch.stack([logits[row] for row in rows])

    def append(self, steps: Iterable[tuple[int, int]]) -> tuple[list[int], Tensor]:
        """The same for rows with one more token each. A row that is given several forks."""
        extensions, kept = [], dict[int, int]()
        for source, token in steps:
            if source in kept:
                row = len(self._rows)
                self._rows.append(self._rows[source][:-1])
            else:
                row, kept[source] = source, len(self._rows[source])
            self._rows[row].append(token)
            extensions.append(_Extension(row, source, kept[source], [token]))
        return [each.row for each in extensions], self._run(extensions, _moves(extensions))

    def _run(self, extensions: list[_Extension], moved: list[tuple[int, int]]) -> Tensor:
        tensor, lengths = partial(indices, device=self._model.device), list(map(len, self._rows))
        tokens = tensor([token for each in extensions for token in each.tokens])
        rows = tensor([each.row for each in extensions for _ in each.tokens])
        positions = tensor([at for _, _, kept, new in extensions for at in range(kept, kept + len(new))])
        spans = starmap(range, pairwise([0, *accumulate(len(each.tokens) for each in extensions)]))
        places = {each.row: span for each, span in zip(extensions, spans, strict=True)}
        moves, longest, numbers = list(map(tensor, zip(*moved, strict=True))), max(lengths), count()

        def store(new: Tensor) -> Tensor:
            states = self._with_room(next(numbers), new, moves, longest)
            states[rows, :, positions] = new
            return states[: len(lengths)]

        packed = Packed(tokens, positions, places, lengths, store)
        try:
            return self._lean(packed) if self._lean else _own_forward(self._model, packed)
        except BaseException:
            self.forget()  # the rows already name tokens whose keys were never stored
            raise

    def _with_room(self, number: int, new: Tensor, moves: list[Tensor], length: int) -> Tensor:
        """One of `_states`, with the rows in their new places, and large enough for them."""
        if number not in self._states:
            self._states[number] = new[:0, :, None]
        states = earlier = self._states[number]
        if len(self._rows) > states.shape[0] or length > states.shape[2]:
            rows, (_, heads, size) = min(self._most_rows, 2 * len(self._rows)), new.shape
            states = self._states[number] = new.new_zeros(rows, heads, length + max(32, length // 8), size)
            earlier = earlier[:, :, : states.shape[2]]
            staying = earlier[: len(self._rows)]
            states[: len(staying), :, : earlier.shape[2]] = staying
        if moves:  # the places to copy to, and from
            states[:, :, : earlier.shape[2]].index_copy_(0, moves[0], earlier.index_select(0, moves[1]))
        return states


def _moves(extensions: list[_Extension]) -> list[tuple[int, int]]:
    return [(each.row, each.source) for each in extensions if each.row != each.source and each.kept]


def _in_passes(extensions: list[_Extension], most_tokens: int) -> Iterator[list[_Extension]]:
    """A row that has more is cut. All its pieces but the last fill a pass, so no pass has two of them."""
    part, size = list[_Extension](), 0
    for row, source, kept, tokens in extensions:
        for start in range(0, len(tokens), most_tokens):
            piece = tokens[start : start + most_tokens]
            if size + len(piece) > most_tokens:
                yield part
                part, size = [], 0
            part.append(_Extension(row, source, kept + start, piece))
            size += len(piece)
    yield part


def _own_forward(model: PreTrainedModel, packed: Packed) -> Tensor:
    """The logits that follow each row."""

    def for_window(window: int | None) -> attention.Attend:
        attend = packed.attention(window)

        def in_layer(query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
            query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
            return attend(query, packed.store(key), packed.store(value), softmax)[None]

        return in_layer

    with attention.with_masks(for_window):
        output = decode_packed(model, packed.tokens, packed.positions)
    return head_logits(model, type(output), output.last_hidden_state[0, packed.last_tokens()[1]])


def _longest_match(prompt: list[int], known: list[tuple[list[int], int]]) -> tuple[int, int]:
    """The most tokens that it shares with one of these sorted rows, and that row."""
    place = bisect_left(known, (prompt, 0))
    neighbours = known[max(0, place - 1) : place + 1]
    return max(((common_prefix(prompt, tokens), row) for tokens, row in neighbours), default=(0, 0))
