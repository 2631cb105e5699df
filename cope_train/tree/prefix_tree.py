"""Prefix trees: token sequences merged so that what they share is computed once. Needs torch alone.

A tree is laid out depth first. A token's position is its depth, and token q sees token k exactly when
`k <= q < subtree_end[k]`, so each path from a root reads as the sequence that it came from.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class Sampled:
    """What the policy loss knows of a sampled turn. Each sequence has a log-probability for each token."""

    advantage: float
    sampler: Sequence[float]
    old: Sequence[float] | None = None
    """The trainer's, under the weights that sampled it. None while those are still its weights."""
    reference: Sequence[float] | None = None
    """The starting model's."""


class Span(NamedTuple):
    """Tokens `[start, end)` of a branch, which carry loss."""

    start: int
    end: int
    weight: float
    label: Hashable = None
    """What to report this span's loss under."""
    sampled: Sampled | None = None
    """Given for the policy loss. Any other span's loss is its negative log-likelihood."""


class Branch(NamedTuple):
    """One sequence with its loss mask. Its tokens come in pieces, which branches can share in memory."""

    pieces: Sequence[Sequence[int]]
    spans: Sequence[Span]

    @property
    def length(self) -> int:
        """Its tokens up to the last that carries loss."""
        return self.spans[-1].end

    def tokens(self) -> list[int]:
        tokens: list[int] = []
        for piece in self.pieces:
            tokens += piece
        del tokens[self.length :]
        return tokens


class Terms(NamedTuple):
    """What a loss sums over: one entry for each token that carries loss in each branch. All are `[terms]`.

    Branches that share a node keep a term each, since a loss need not be linear in what sets them apart.
    """

    node: Tensor
    """The node whose output predicts the target."""
    target: Tensor
    weight: Tensor
    span: Tensor
    """An index into the tree's `spans`."""
    sampled: Tensor
    """True for the terms of the policy loss."""


@dataclass(frozen=True)
class Tree:
    """The input of one forward pass. It may have several roots. The three tensors are `[nodes]`."""

    tokens: Tensor
    depth: Tensor
    subtree_end: Tensor
    terms: Terms
    spans: Sequence[Span]

    @classmethod
    def of(cls, branches: Iterable[Branch], device: torch.device | str = "cpu") -> "Tree":
        tokens: list[int] = []
        depth: list[int] = []
        subtree_end: list[int] = []
        spans: list[Span] = []
        nodes: list[int] = []
        targets: list[int] = []
        path: list[int] = []  # the nodes from the root to the last one laid out

        def leave(below: int) -> None:
            for node in path[below:]:
                subtree_end[node] = len(tokens)
            del path[below:]

        for branch, inputs, last, shared in _depth_first(branches):
            leave(shared)
            path += range(len(tokens), len(tokens) + len(inputs) - shared)
            tokens += inputs[shared:]
            depth += range(shared, len(inputs))
            subtree_end += [0] * (len(inputs) - shared)
            for span in branch.spans:
                if span.start < 1:
                    raise ValueError("Nothing predicts a branch's first token, so it cannot carry loss.")
                nodes += path[span.start - 1 : span.end - 1]
                targets += [*inputs[span.start : span.end], last][: span.end - span.start]
                spans.append(span)
        leave(0)

        def tensor(values: Sequence[float], dtype: torch.dtype = torch.long) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        owner = torch.repeat_interleave(tensor([span.end - span.start for span in spans]))
        weight = tensor([span.weight for span in spans], torch.float32)[owner]
        sampled = tensor([span.sampled is not None for span in spans], torch.bool)[owner]
        terms = Terms(tensor(nodes), tensor(targets), weight, owner, sampled)
        return cls(tensor(tokens), tensor(depth), tensor(subtree_end), terms, spans)

    def __len__(self) -> int:
        return len(self.tokens)


class MicroBatch(NamedTuple):
    """The branches of one tree, and how many tokens it will have."""

    branches: list[Branch]
    tokens: int


def pack(branches: Iterable[Branch], max_tokens: int) -> list[MicroBatch]:
    """Divide branches among trees of at most `max_tokens`, cutting where the fewest tokens are repeated."""
    laid = _depth_first(branches)
    added = [0, *accumulate(len(entry.inputs) - entry.shared for entry in laid)]

    def size(first: int, end: int) -> int:
        return laid[first].shared + added[end] - added[first]

    # best[end]: for laid[:end], the tokens repeated, the trees, and where the last tree starts.
    best = [(0, 0, 0)]
    starting_at = []  # the same, if the last tree starts at each branch
    for end, entry in enumerate(laid, 1):
        starting_at.append((best[-1][0] + entry.shared, best[-1][1] + 1, end - 1))
        earliest = bisect_left(range(end), True, key=lambda first: size(first, end) <= max_tokens)
        if earliest == end:
            raise ValueError(f"A branch of {size(end - 1, end):,} tokens does not fit in {max_tokens:,}.")
        best.append(min(starting_at[earliest:]))
    cuts = [len(laid)]
    while cuts[-1]:
        cuts.append(best[cuts[-1]][2])
    return _cut(laid, cuts[::-1])


def pack_per_sample(branches: Iterable[Branch]) -> list[MicroBatch]:
    """Trees that never fork: plain sequences, for models that no mask can give a tree."""
    laid = _depth_first(branches)
    forks = [i for i, entry in enumerate(laid) if i == 0 or entry.shared < len(laid[i - 1].inputs)]
    return _cut(laid, [*forks, len(laid)])


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items two sequences of one type share at their start."""
    # Comparing slices runs in C, so a few comparisons beat one loop in Python.
    shared, at_most = 0, min(len(first), len(second))
    while shared < at_most:
        middle = (shared + at_most + 1) // 2
        if first[shared:middle] == second[shared:middle]:
            shared = middle
        else:
            at_most = middle - 1
    return shared


class _Laid(NamedTuple):
    branch: Branch
    inputs: list[int]
    last: int
    """The last token is only ever a target, so it needs no node."""
    shared: int
    """How many of its inputs the branch before it has too."""


def _depth_first(branches: Iterable[Branch]) -> list[_Laid]:
    """Sorted sequences are the leaves of their prefix tree in depth-first order."""
    split = ((tokens, tokens.pop(), branch) for branch in branches for tokens in [branch.tokens()])
    laid: list[_Laid] = []
    for inputs, last, branch in sorted(split, key=lambda entry: entry[0]):
        laid.append(_Laid(branch, inputs, last, common_prefix(laid[-1].inputs, inputs) if laid else 0))
    return laid


def _cut(laid: list[_Laid], cuts: list[int]) -> list[MicroBatch]:
    runs = (laid[first:end] for first, end in pairwise(cuts))
    return [
        MicroBatch(
            [entry.branch for entry in run], run[0].shared + sum(len(e.inputs) - e.shared for e in run)
        )
        for run in runs
    ]
