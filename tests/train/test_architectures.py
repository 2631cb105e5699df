"""Which models take a tree, and that each gets its own numbers either way."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2PreTrainedModel

from cope_train.engine.lora import prepare
from cope_train.engine.models import load_model
from cope_train.tree import blocks, forward
from cope_train.tree.forward import Forward
from cope_train.tree.prefix_tree import Branch, Span, Tree
from tests.train.architectures import MULTIMODAL, TEXT, assert_same, make, our_loss, own_loss, with_gradients
from tests.train.conftest import SMOLLM2

HALF = {"bfloat16": torch.bfloat16, "float16": torch.float16}
OBSTACLES = {
    "phi3": "depends on the longest sequence",
    "bloom": "cannot be replaced",
    **dict.fromkeys(["llama4", "llama4_text"], "chunked_attention layers"),
    **dict.fromkeys(
        ["mamba", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], "linear_attention layers"
    ),
}


@pytest.fixture(autouse=True)
def _many_blocks_and_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "_SMALLEST_BLOCK", 11)
    monkeypatch.setattr(forward, "_LOGITS_A_CHUNK", 64 * 9)


@pytest.mark.parametrize("family", [*TEXT, *MULTIMODAL])
def test_loss_and_gradients_are_those_of_the_models_own_eager_forward(family, caplog):
    eager, model = make(family, "eager"), make(family)
    expected = with_gradients(eager, own_loss(eager))
    runner = Forward(model)
    assert runner.per_sample == (family in OBSTACLES)
    assert runner.narrows == (family not in {*OBSTACLES, "gpt2"})  # GPT-2 reshapes its output as its input
    assert OBSTACLES.get(family, "") in caplog.text
    assert_same(with_gradients(model, our_loss(runner)), expected)
    with torch.no_grad():  # ordinary calls work as before
        ids = torch.tensor([[5, 6, 7, 8, 9]])
        found, own = (each(input_ids=ids, logits_to_keep=3).logits for each in (model, eager))
        torch.testing.assert_close(found, own, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt_oss", "qwen3_moe"])
def test_packing_and_gradient_checkpointing_change_nothing(family):
    model = make(family).train()
    expected = with_gradients(model, own_loss(model))
    runners = Forward(model), Forward(model, per_sample=True)
    prepare(model, None, gradient_checkpointing=True)
    assert model.model.layers[0].gradient_checkpointing
    for runner in runners:
        assert_same(with_gradients(model, our_loss(runner, max_tokens=40)), expected)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_last_layer_works_only_on_the_nodes_with_loss(lora_rank):
    model, rows = make("llama").train(), []
    runner = Forward(model)
    prepare(model, lora_rank, gradient_checkpointing=False)
    expected = with_gradients(model, own_loss(model))
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda module, args, output: rows.append(output.shape[1]))
    assert_same(with_gradients(model, our_loss(runner)), expected)
    assert rows == [62, 20]


def test_each_turn_of_a_row_gets_the_router_loss_of_the_row_up_to_there():
    model, tokens = make("qwen3_moe"), list(range(5, 25))
    turns = [Span(4, 8, 1.0), Span(15, 20, 2.0)]
    expected = own_loss(model, [Branch([tokens], [turn]) for turn in turns])
    torch.testing.assert_close(our_loss(Forward(model), [Branch([tokens], turns)]), expected)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_what_is_kept_for_the_backward_pass_is_linear_in_the_tree(family):
    runner = Forward(make(family))

    def kept(length):
        sizes = {}
        tree = Tree.of([Branch([[5, 6, 7, 8] * (length // 4)], [Span(length - 2, length, 1.0)])])

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            runner(tree)
        return sum(sizes.values())

    assert kept(400) < 2.05 * kept(200)


def leaks_between_branches(model):
    """As a convolution does, though no config says so."""

    def mix(module, args, output):
        return output + 0.02 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.model.layers[0].mlp.register_forward_hook(mix)


def ignores_positions(model):
    def count(module, args, kwargs):
        return args, kwargs | {"position_ids": None}

    model.model.register_forward_pre_hook(count, with_kwargs=True)


@pytest.mark.parametrize("fault", [leaks_between_branches, ignores_positions, None])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast", "accelerate"])
def test_the_decision_is_the_same_in_every_precision_and_changes_no_weight(fault, precision, caplog):
    model = make("llama").to(HALF.get(precision, torch.float32)).train()
    if precision == "accelerate":  # as its mixed precision wraps a model
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    if fault:
        fault(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        assert Forward(model).per_sample == bool(fault)
    assert ("other numbers" in caplog.text) == bool(fault)
    assert (model.config._attn_implementation == "sdpa") == bool(fault)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "qwen3_moe", "gemma4"])
def test_a_tree_in_bfloat16_is_close_to_float32(family):
    model = make(family)
    expected = own_loss(model)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = our_loss(Forward(model))
    runner = Forward(make(family).bfloat16())
    assert not runner.per_sample
    for loss in (mixed, our_loss(runner)):
        loss.backward()
        torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)


def test_the_real_smollm2_keeps_its_tree_in_bfloat16():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert not Forward(model).per_sample


@pytest.mark.parametrize("fault", [leaks_between_branches, None])
def test_a_model_is_tried_once_and_its_reference_model_never(fault, caplog):
    model, reference, calls = make("llama"), make("llama").bfloat16(), []
    if fault:
        fault(model)
    first = Forward(model)
    for each in (model, reference):
        each.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    assert Forward(model).per_sample == first.for_copy(reference).per_sample == bool(fault)
    assert not calls
    assert caplog.text.count("cannot take a prefix tree") == bool(fault)


def test_a_loaded_model_keeps_its_cap_on_attention(tmp_path, monkeypatch):
    monkeypatch.setattr(Gemma2PreTrainedModel, "_supports_sdpa", True)  # as in transformers 5.17
    (eager := make("gemma2", "eager")).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    torch.testing.assert_close(own_loss(model), own_loss(eager))
    assert not Forward(model).per_sample
