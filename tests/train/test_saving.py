"""What is loaded, adapted and saved is the model that was given."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from cope_data import InputError
from cope_train.engine.lora import load_for_training, prepare, without_adapter
from cope_train.engine.models import load_model, mixed_precision, without_progress_bars
from cope_train.engine.ranks import Ranks
from cope_train.engine.saving import checkpoint_weights, export_model, plain_weights
from cope_train.engine.settings import TrainerSettings
from cope_train.engine.sharding import shard
from cope_train.tree.forward import Forward
from tests.train.architectures import BRANCHES, MULTIMODAL, make, our_loss, own_loss

WITH_EXPERTS = ["qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "glm4_moe", "qwen3_5_moe", "llama4"]
SHARDED = [("qwen3_moe", 2), ("gpt_oss", 2), ("gemma3", 2), ("gemma3", None), ("glm4_moe", None)]
PROCESSOR = '{"image_processor_type": "Any"}'


class NoTokenizer:
    def save_pretrained(self, folder):
        pass


def save(family, folder):
    model = make(family)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_()
    with without_progress_bars():
        model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return model


def config_in(folder):
    """But for the dtype, which loading adds to each part."""
    text = (folder / "config.json").read_text()
    return json.loads(text, object_hook=lambda part: part | {"dtype": None})


def train_and_export(start, out, lora_rank, ranks, bfloat16=False):
    """Two steps, since at first LoRA has a gradient for only one of its factors."""
    torch.manual_seed(0)
    model = load_for_training(start, TrainerSettings(lora_rank=lora_rank, bfloat16=bfloat16), ranks)
    forward = Forward(model)
    adapted = prepare(model, lora_rank, gradient_checkpointing=False)
    if ranks.count > 1:
        shard(forward, ranks, bfloat16)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for _ in range(2):
        with mixed_precision(ranks.device, bfloat16):
            loss = our_loss(forward, ranks.share(BRANCHES, len(BRANCHES)))
        (loss * ranks.count).backward()
        optimizer.step()
        optimizer.zero_grad()
    export_model(model, adapted, NoTokenizer(), out, ranks)
    return model


@pytest.mark.parametrize(
    ("family", "lora_rank"),
    [(family, 2) for family in dict.fromkeys(["gpt2", "mamba", *WITH_EXPERTS, *MULTIMODAL])]
    + [("glm4_moe", None), ("gemma3", None), ("qwen3_5", None)],
)
def test_the_saved_model_is_the_trained_one_in_the_form_it_came_in(family, lora_rank, tmp_path):
    start, out = tmp_path / "start", tmp_path / "out"
    original = save(family, start)
    trained = train_and_export(start, out, lora_rank, Ranks(alone=True))

    before, after = (load_file(folder / "model.safetensors") for folder in (start, out))
    assert after.keys() == before.keys()
    torch.testing.assert_close(dict(checkpoint_weights(trained, untied=False)), after, rtol=0, atol=0)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert not any(part in name for name in changed for part in ("vision", "visual", "projector"))
    assert config_in(out) == config_in(start)
    if family in MULTIMODAL:
        assert (out / "preprocessor_config.json").read_text() == PROCESSOR

    with torch.no_grad():
        expected, at_first = own_loss(trained, BRANCHES[1:2]), own_loss(original, BRANCHES[1:2])
        assert abs(expected - at_first) > 1e-4 * at_first
        torch.testing.assert_close(own_loss(load_model(out), BRANCHES[1:2]), expected)
        merged = dict(plain_weights(trained))
        experts = [
            name for name, each in original.named_parameters() if each.ndim == 3 and ".experts." in name
        ]
        assert bool(experts) == (family in WITH_EXPERTS)
        assert not any(torch.equal(merged[name], original.get_parameter(name)) for name in experts)
        if lora_rank:
            adapter = load_file(out / "adapter/adapter_model.safetensors")
            assert not any(part in name for name in adapter for part in ("vision", "visual", "projector"))
            with without_adapter(trained):
                torch.testing.assert_close(own_loss(trained, BRANCHES[1:2]), at_first)
            peft.PeftModel.from_pretrained(original, out / "adapter")
            torch.testing.assert_close(own_loss(original, BRANCHES[1:2]), expected)


def assert_is_the_start_with_its_adapter(start, out):
    """Each weight is within one step of bfloat16 of the frozen one plus the adapter's change."""
    frozen = load_model(start, dtype=torch.bfloat16).float()
    before = {name: each.clone() for name, each in frozen.state_dict().items()}
    merged = peft.PeftModel.from_pretrained(frozen, out / "adapter").merge_and_unload().state_dict()
    saved = load_model(out).state_dict()
    assert any(not torch.equal(each, saved[name]) for name, each in before.items())
    torch.testing.assert_close(saved, merged, rtol=2**-7, atol=1e-7)
    assert AutoConfig.from_pretrained(out).dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["gpt2", "mamba", "qwen3_moe", "gpt_oss", "gemma3"])
def test_lora_holds_and_saves_its_base_in_bfloat16(family, tmp_path):
    save(family, tmp_path / "start")
    trained = train_and_export(tmp_path / "start", tmp_path / "out", 2, Ranks(alone=True), bfloat16=True)
    kinds = {(each.requires_grad, each.dtype) for each in trained.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert_is_the_start_with_its_adapter(tmp_path / "start", tmp_path / "out")


def test_samplers_and_the_saved_model_get_all_of_an_adapter_that_is_smaller_than_bfloat16s_rounding(tmp_path):
    model = make("llama", hidden_size=256).bfloat16()
    adapted = prepare(model, 2, gradient_checkpointing=False)
    layer, name = model.model.layers[0].self_attn.q_proj, "model.layers.0.self_attn.q_proj.weight"
    torch.nn.init.normal_(layer.lora_B.default.weight, std=1e-3)
    handed = dict(checkpoint_weights(model, untied=False))[name]
    export_model(model, adapted, NoTokenizer(), tmp_path, Ranks(alone=True))
    assert handed.dtype == torch.bfloat16
    assert torch.equal(handed, load_model(tmp_path, dtype=torch.bfloat16).get_parameter(name))
    change = layer.get_delta_weight("default").detach()
    nearest, ours = (
        float(((each.float() - layer.weight) * change).sum() / change.square().sum())
        for each in ((layer.weight + change).bfloat16(), handed)
    )
    assert nearest < 0.6 and ours == pytest.approx(1, abs=0.03)


def test_two_sharded_ranks_save_what_one_does(tmp_path):
    for family, lora_rank in SHARDED:
        save(family, tmp_path / family)
        train_and_export(
            tmp_path / family, tmp_path / f"one-{family}-{lora_rank}", lora_rank, Ranks(alone=True)
        )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, *launch.split(), "-m", "tests.train.test_saving", tmp_path],
        check=True,
        env=environment,
        timeout=600,
    )
    files = sorted(tmp_path.glob("one-*/**/*.safetensors"))
    assert len(files) == len(SHARDED) + sum(bool(lora_rank) for _, lora_rank in SHARDED)
    for one in files:
        two = tmp_path / str(one.relative_to(tmp_path)).replace("one-", "two-")
        torch.testing.assert_close(load_file(two), load_file(one), rtol=0, atol=1e-5)
    assert_is_the_start_with_its_adapter(tmp_path / "gemma3", tmp_path / "bfloat16")


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_a_model_that_is_no_decoder_is_refused_by_name_before_its_weights_are_read(family, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"is a {family} model"):
        load_model(tmp_path)


def test_a_quantized_model_is_refused():
    model = make("llama")
    model.is_quantized = True  # as transformers marks one; its quantizers need libraries of their own
    with pytest.raises(InputError, match="is quantized"):
        prepare(model, 2, gradient_checkpointing=False)


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), Ranks()
    for family, lora_rank in SHARDED:
        train_and_export(folder / family, folder / f"two-{family}-{lora_rank}", lora_rank, ranks)
    train_and_export(folder / "gemma3", folder / "bfloat16", 2, ranks, bfloat16=True)
