import subprocess
import sys
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cope_train.tree import blocks
from cope_train.tree.prefix_tree import Branch, Span, Tree, pack, pack_per_sample


@st.composite
def branch(draw):
    tokens = draw(st.lists(st.integers(0, 2), min_size=2, max_size=8))
    return Branch(
        [tokens], [Span(draw(st.integers(1, len(tokens) - 1)), len(tokens), draw(st.integers(1, 4)))]
    )


forests = st.lists(branch(), min_size=1, max_size=10)


def predictions(branches):
    """Each (context, target, weight) that the branches ask for."""
    return Counter(
        (tuple(b.tokens()[:i]), b.tokens()[i], span.weight)
        for b in branches
        for span in b.spans
        for i in range(span.start, span.end)
    )


def seen_by(tree, node):
    visible = [k for k in range(len(tree)) if k <= node < tree.subtree_end[k]]
    assert tree.depth[visible].tolist() == list(range(len(visible)))
    return tuple(tree.tokens[visible].tolist())


@given(forests)
def test_each_term_sees_its_own_sequence_and_each_prefix_is_one_node(branches):
    tree = Tree.of(branches)
    node, target, weight, *_ = (column.tolist() for column in tree.terms)
    assert Counter(zip((seen_by(tree, n) for n in node), target, weight, strict=True)) == predictions(
        branches
    )
    assert len(tree) == len({tuple(b.tokens()[:i]) for b in branches for i in range(1, b.length)})


@given(forests, st.integers(7, 30))
def test_packing_keeps_every_branch_and_the_budget(branches, budget):
    batches = pack(branches, budget)
    assert predictions(b for batch in batches for b in batch.branches) == predictions(branches)
    assert all(len(Tree.of(batch.branches)) == batch.tokens <= budget for batch in batches)


@given(forests)
def test_per_sample_trees_are_plain_sequences(branches):
    batches = pack_per_sample(branches)
    assert predictions(b for batch in batches for b in batch.branches) == predictions(branches)
    assert all(Tree.of(batch.branches).depth.tolist() == list(range(batch.tokens)) for batch in batches)


@pytest.mark.parametrize("window", [9, 1000])
@pytest.mark.parametrize("for_loss_alone", [False, True])
def test_blocks_give_the_attention_and_gradients_of_one_dense_mask(window, for_loss_alone, monkeypatch):
    monkeypatch.setattr(blocks, "_SMALLEST_BLOCK", 2)
    rows = [[1] * 20 + [episode] * steps + [9] * 6 for episode in (2, 3) for steps in (3, 8, 14)]
    tree = Tree.of(Branch([row], [Span(len(row) - 4, len(row), 1.0)]) for row in rows)
    keys = torch.arange(len(tree))
    nodes = tree.terms.node.sort().values if for_loss_alone else keys
    sees = (keys <= nodes[:, None]) & (nodes[:, None] < tree.subtree_end)
    sees &= tree.depth[nodes, None] < tree.depth + window
    torch.manual_seed(0)
    shapes = [(4, len(nodes)), (2, len(tree)), (2, len(tree))]
    inputs = [torch.randn(1, *shape, 8, requires_grad=True) for shape in shapes]
    dense = torch.nn.functional.scaled_dot_product_attention(*inputs, sees, scale=0.5, enable_gqa=True)
    ours = blocks.Mask(tree, window, nodes).attend(*inputs, blocks.Softmax(0.5))
    found, expected = ((each, *torch.autograd.grad(each.sin().sum(), inputs)) for each in (ours, dense))
    torch.testing.assert_close(found, expected)


def test_a_batch_is_cut_between_episodes_rather_than_inside_one():
    episodes = [
        Branch([[first] * 10 + [fork, 0, 0]], [Span(11, 13, 1.0)]) for first in (1, 2) for fork in (5, 6, 7)
    ]
    assert [batch.tokens for batch in pack(episodes, 30)] == [16, 16]


def test_a_branch_over_the_budget_is_refused_rather_than_cut():
    with pytest.raises(ValueError, match="9 tokens does not fit in 8"):
        pack([Branch([range(10)], [Span(9, 10, 1.0)])], 8)


def test_the_tree_and_the_losses_need_torch_alone():
    absent = ["polars", "pyarrow", "gymnasium", "transformers", "msgspec"]
    needed = "cope_train.tree.prefix_tree, cope_train.tree.blocks, cope_train.losses"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {needed}"
    # The forward pass and its checks need transformers too, but still nothing for tables or environments.
    program += "; del sys.modules['transformers']; import scripts.gpu_checks.__main__"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
