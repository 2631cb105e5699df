"""Ways to compute an update's gradient, all with the same loss code, token budget and output head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import ModelOutput

from cope_train.engine.models import attention_for_any_length
from cope_train.online.objective import online_loss
from cope_train.tree.forward import Forward
from cope_train.tree.prefix_tree import MicroBatch, Span, Terms, Tree, pack_per_sample
from scripts.bench_update.workloads import Trajectory

WAYS = ("grpo", "grpo-tree", "per-sample", "tree")
"""GRPO alone and CoPE, each as separate sequences and as a prefix tree."""

# In place of `LossSettings`, whose module needs polars and gymnasium.
_LOSS: Any = SimpleNamespace(
    clip=0.2, importance_cap=None, kl_coef=0, entropy_coef=0, auxiliary_coefs={"forecast": 0.01}
)


class _Packed(Forward):
    """Sequences end to end, with no padding and no mask: each goes through the causal kernel alone."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, per_sample=True)  # so that it is not tried on a tree that forks
        self.per_sample = False
        model.set_attn_implementation("packed")

    def _decode(self, tree: Tree, options: dict[str, bool]) -> ModelOutput:
        roots = (tree.depth == 0).nonzero()[:, 0]
        return self.model.get_decoder()(
            input_ids=tree.tokens[None],
            position_ids=tree.depth[None],
            lengths=(tree.subtree_end[roots] - roots).tolist(),
            use_cache=False,
        )


def _attend_apart(module: Any, *inputs: Tensor, lengths: list[int], **kwargs: Any) -> tuple[Tensor, None]:
    sequences = zip(*(each.split(lengths, dim=2) for each in inputs[:3]), strict=True)
    with attention_for_any_length():
        outputs = [sdpa_attention_forward(module, *each, None, **kwargs)[0] for each in sequences]
    return torch.cat(outputs, 1), None


AttentionInterface.register("packed", _attend_apart)


def runner(way: str, model: PreTrainedModel) -> Forward:
    model.set_attn_implementation("sdpa")
    forward = Forward(model, flex=True) if way.endswith("tree") else _Packed(model)
    assert not forward.per_sample
    forward.narrows = False  # the few layers that are timed stand for all of a deep model's
    return forward


def backward(
    way: str, forward: Forward, group: Sequence[Trajectory], budget: int, autocast: bool = False
) -> int:
    """Gather the group's gradient, and return how many tokens that computed."""
    model, tokens = forward.model, 0
    for tree in _trees(way, forward, group, budget):
        # A model that is scaled down has a smaller vocabulary.
        size = model.config.vocab_size
        tree = replace(
            tree, tokens=tree.tokens % size, terms=tree.terms._replace(target=tree.terms.target % size)
        )
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            scores = forward(tree)
        online_loss(tree, scores, _LOSS, sampled_tokens=1)["loss"].backward()
        tokens += len(tree)
    return tokens


def _trees(way: str, forward: Forward, group: Sequence[Trajectory], budget: int) -> Iterator[Tree]:
    device = forward.model.device
    if way.startswith("grpo"):
        group = [each._replace(forecasts=[]) for each in group]
    if way.endswith("tree"):
        branches = (branch for each in group for branch in (*each.turns, *each.forecasts))
        return (Tree.of(batch.branches, device) for batch in forward.pack(branches, budget))
    sequences = [sequence for each in group for sequence in pack_per_sample(each.turns)]
    sequences += [sequence for each in group for row in each.forecasts for sequence in pack_per_sample([row])]
    bins: list[list[MicroBatch]] = []
    for sequence in sorted(sequences, key=lambda each: -each.tokens):
        room = (each for each in bins if sum(member.tokens for member in each) + sequence.tokens <= budget)
        if (chosen := next(room, None)) is None:
            bins.append(chosen := [])
        chosen.append(sequence)
    return (_end_to_end([Tree.of(sequence.branches, device) for sequence in each]) for each in bins)


def _end_to_end(trees: Sequence[Tree]) -> Tree:
    columns, terms, nodes = [], [], 0
    spans: list[Span] = []
    for tree in trees:
        columns.append((tree.tokens, tree.depth, tree.subtree_end + nodes))
        terms.append(tree.terms._replace(node=tree.terms.node + nodes, span=tree.terms.span + len(spans)))
        nodes, spans = nodes + len(tree), [*spans, *tree.spans]
    tokens, depth, subtree_end = map(torch.cat, zip(*columns, strict=True))
    return Tree(tokens, depth, subtree_end, Terms(*map(torch.cat, zip(*terms, strict=True))), spans)
