import random

import pytest
import torch

from cope_train.tree import flex
from cope_train.tree.decoder import decode
from cope_train.tree.forward import Forward
from cope_train.tree.prefix_tree import Branch, Span, Tree
from tests.train.architectures import BRANCHES, assert_same, make, with_gradients


def bushy(seed, trunk=1500):
    rng = random.Random(seed)
    tokens = rng.choices(range(50), k=trunk)
    forks = (
        [*tokens[: rng.randrange(trunk)], *rng.choices(range(50), k=rng.randrange(5, 300))] for _ in range(6)
    )
    return [Branch([fork], [Span(len(fork) - 4, len(fork), 1.0)]) for fork in forks]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("window", [300, 10_000])
def test_the_listed_blocks_cover_the_dense_mask_and_whole_ones_need_none(seed, window):
    tree = Tree.of(bushy(seed))
    nodes, mask = torch.arange(len(tree)), flex.block_mask(tree, window)
    ancestor = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.subtree_end)
    dense = ancestor & (tree.depth[:, None] - tree.depth < window)

    def spread(counts, indices):
        blocks = torch.zeros(indices.shape[2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            blocks[row, indices[0, 0, row, :count]] = True
        return blocks[nodes // 128][:, nodes // 128]

    partial, whole = (
        spread(mask.kv_num_blocks, mask.kv_indices),
        spread(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    assert whole.any()
    assert (ancestor & ~whole & ~partial).any() == (window == 300)  # blocks beyond the window are skipped
    assert not (partial & whole).any()
    assert torch.equal(whole | (partial & mask.mask_mod(0, 0, nodes[:, None], nodes)), dense)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_windows_caps_and_sinks_give_the_same_gradient_in_flex_attentions_reference_code(family, monkeypatch):
    monkeypatch.setattr(flex, "_compiled", lambda: flex.flex_attention)
    # PyTorch refuses gradients on a CPU, though only its compiled kernel lacks them.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    model, tree = Forward(make(family)).model, Tree.of(BRANCHES)
    blocks, flexed = (
        with_gradients(model, decode(model, tree, with_flex=on).last_hidden_state.sin().sum())
        for on in (False, True)
    )
    assert_same(flexed, blocks)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@torch.no_grad()
def test_the_compiled_kernel_gives_the_same_states_on_a_cpu(family, monkeypatch):
    """Forward only, without sinks and for one length, which is all that FlexAttention can do on a CPU."""
    monkeypatch.setattr(flex, "_compiled", lambda: torch.compile(flex.flex_attention, dynamic=False))
    model, tree = Forward(make(family, head_dim=16)).model, Tree.of(bushy(0))
    blocks, flexed = (decode(model, tree, with_flex=on).last_hidden_state for on in (False, True))
    torch.testing.assert_close(flexed, blocks, atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and `-m gpu`")
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
def test_on_a_gpu_the_gradient_is_the_same_and_new_lengths_compile_nothing(family):
    model = make(family, "eager", head_dim=16).cuda()
    assert not Forward(model).per_sample

    def gradient(branches, **how):
        model.zero_grad()
        forward = Forward(model, **how)
        for batch in forward.pack(branches, 100_000):
            forward.run(batch)[1].sum().backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    for seed in range(4):
        expected = gradient(bushy(seed), per_sample=True)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert (gradient(bushy(seed), flex=True) - expected).norm() < 1e-3 * expected.norm()
