"""A run that cannot fit is refused before it starts, with advice that holds."""

import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from cope_cli.main import main
from cope_data import CopeError
from cope_envs.settings import Sampling
from cope_train import fit, score, train
from cope_train.engine import memory
from cope_train.engine.footprint import MemoryPlan, ModelSize, estimate, total
from cope_train.engine.lora import load_for_training
from cope_train.engine.models import empty_model
from cope_train.engine.ranks import Ranks
from cope_train.engine.settings import TrainerSettings
from cope_train.engine.trainer import Trainer
from cope_train.online.recipe_files import load_recipe
from cope_train.samplers.base import Job
from cope_train.samplers.hf import TransformersPolicy
from cope_train.tokenize.encoder import Encoder
from cope_train.tree.forward import Forward
from cope_train.tree.prefix_tree import Branch, MicroBatch, Span
from tests.train.architectures import MULTIMODAL, TEXT, make

QWEN = {  # hidden size, MLP, heads, key heads, vocabulary
    "Qwen/Qwen2.5-7B-Instruct": (3584, 18944, 28, 4, 152064),
    "Qwen/Qwen2.5-1.5B-Instruct": (1536, 8960, 12, 2, 151936),
}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """Folders with no weights or tokenizer, so a run that gets past the check fails to load."""
    folders = {name: tmp_path_factory.mktemp("config") for name in QWEN}
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    for name, shape in QWEN.items():
        config = Qwen2Config(**dict(zip(keys, shape, strict=True)), num_hidden_layers=28)
        config.tie_word_embeddings = "1.5B" in name
        config.save_pretrained(folders[name])
    return folders


@pytest.fixture
def machine(monkeypatch):
    """Pretend to have a device of so many GB. Nothing is put on it."""

    def have(gigabytes, device="cuda", host=500):
        monkeypatch.setattr("cope_train.engine.ranks.best_device", lambda: torch.device(device))
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        monkeypatch.setattr(memory, "device_memory", lambda *_: gigabytes * 1e9)
        monkeypatch.setattr(memory, "main_memory", lambda: host * 1e9)

    return have


def check(recipe, configs, ranks=1, **overrides):
    recipe, devices = load_recipe(recipe, overrides), Ranks(alone=True)
    devices.count, devices.gather = ranks, list
    with memory.within_memory(configs[recipe.model], recipe, devices):
        pass


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss", "gemma3"])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_least_is_no_more_than_a_trainer_holds(family, lora_rank, tmp_path):
    make(family).save_pretrained(tmp_path)
    settings, ranks = TrainerSettings(lora_rank=lora_rank, bfloat16=True), Ranks(alone=True)
    trainer = Trainer(load_for_training(tmp_path, settings, ranks), settings, ranks)
    weights = list(trainer.model.parameters())
    held = sum(each.nbytes * (4 if each.requires_grad else 1) for each in weights)
    plan = MemoryPlan(max_tokens=1, bfloat16=True, lora_rank=lora_rank)
    assert 0.75 * held < total(estimate(ModelSize.of(empty_model(tmp_path)), plan).least) <= held


@pytest.mark.parametrize("settings", [{}, {"bfloat16": True}, {"bfloat16": True, "lora_rank": 2}])
def test_activations_are_near_what_autograd_keeps(settings, small_model, tmp_path):
    small_model(50, hidden_size=64, intermediate_size=320).save_pretrained(tmp_path)
    settings, ranks = TrainerSettings(**settings), Ranks(alone=True)
    trainer = Trainer(load_for_training(tmp_path, settings, ranks), settings, ranks)
    size = ModelSize.of(empty_model(tmp_path))

    def kept(tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            list(trainer.passes([MicroBatch([Branch([[1] * tokens], [Span(1, tokens, 1.0)])], 0)]))
        plan = MemoryPlan(max_tokens=tokens, bfloat16=trainer.bfloat16, lora_rank=settings.lora_rank)
        return torch.tensor([sum(map(len, storages.values())), estimate(size, plan).peak["activations"]])

    measured, estimated = kept(128) - kept(64)
    assert 0.9 < estimated / measured < 1.5


@pytest.mark.parametrize(("recipe", "gigabytes"), [("alfworld-80gb", 79), ("alfworld-24gb", 23)])
def test_the_recipes_for_one_card_fit_it(recipe, gigabytes, configs, machine, caplog):
    machine(0.8 * gigabytes)
    check(recipe, configs)
    assert not caplog.records


@pytest.mark.parametrize(("gigabytes", "sampler"), [(80, "vllm"), (40, "vllm"), (80, "hf"), (32, "hf")])
def test_each_piece_of_advice_passes_the_check(gigabytes, sampler, configs, machine, caplog):
    machine(gigabytes)
    with pytest.raises(
        CopeError, match=r"at least 137.1 GB \(weights 30.5, optimizer state 60.9,"
    ) as refusal:
        check("alfworld", configs, sampler=sampler)
    advice = re.findall(r"^  (?:(\d+) GPUs)?(.*): about", str(refusal.value), re.MULTILINE)
    assert advice
    for ranks, flags in advice:
        check(
            "alfworld", configs, int(ranks or 1), sampler=sampler, **dict(re.findall(r"(\w+)=(\w+)", flags))
        )
    assert not caplog.records


def test_a_long_context_is_charged_only_as_far_as_vllm_is_given_it(configs, machine, tmp_path, caplog):
    name = "Qwen/Qwen2.5-7B-Instruct"
    Qwen2Config.from_pretrained(configs[name], max_position_embeddings=2**20).save_pretrained(tmp_path)
    machine(80)
    for key in "max_episode_tokens", "vllm.max_model_len":
        with pytest.raises(CopeError, match="A longer episode is cut short") as refusal:
            check("alfworld-80gb", {name: tmp_path}, sampler="vllm", **{key: 2**20})
        advice = dict(re.findall(r"([\w.]+)=(\w+)", str(refusal.value).splitlines()[2]))
        assert int(advice[key]) < 2**20
        keys = {setting: int(value) if value.isdigit() else value for setting, value in advice.items()}
        check("alfworld-80gb", {name: tmp_path}, sampler="vllm", **keys)
    assert not caplog.records


def test_an_episode_is_charged_no_more_than_the_models_context():
    size = ModelSize.of(make("llama", max_position_embeddings=100))
    plan = MemoryPlan(max_tokens=1, bfloat16=False, sampler="hf", concurrency=10**5, max_episode_tokens=100)
    assert estimate(size, replace(plan, max_episode_tokens=9000)) == estimate(size, plan)


def test_a_cpu_is_offered_bfloat16(configs, dataset_in, machine):
    machine(25, "cpu")
    with pytest.raises(CopeError, match=r"\n  --bfloat16.*: about"):
        score(dataset_in["list"], configs["Qwen/Qwen2.5-7B-Instruct"])


def test_a_model_with_no_head_is_named(monkeypatch):
    model = make("llama")
    monkeypatch.setattr(model, "get_output_embeddings", lambda: None)
    with pytest.raises(CopeError, match="LlamaForCausalLM has no language model head"):
        ModelSize.of(model)


def test_fit_is_refused_with_flags_that_get_it_past_the_check(configs, dataset_in, machine, tmp_path, capsys):
    machine(20, "cpu")
    model = configs["Qwen/Qwen2.5-1.5B-Instruct"]
    command = ["fit", str(dataset_in["list"]), "--model", str(model), "--out", str(tmp_path / "run")]
    assert main(command) == 2
    refusal = capsys.readouterr().err
    assert "at least 24.7 GB" in refusal and "GPUs" not in refusal
    assert not (tmp_path / "run").exists()
    [lora] = re.findall(r"^  (--lora-rank.*): about", refusal, re.MULTILINE)
    for flags in (lora, "--no-check-memory"):
        assert flags in refusal and main(command + shlex.split(flags)) == 2
        assert "GB" not in capsys.readouterr().err


def test_a_model_that_main_memory_could_not_save_is_refused(configs, machine):
    machine(80, host=12)
    with pytest.raises(CopeError, match=r"could not be saved: that takes 15\.2 GB"):
        check("alfworld-80gb", configs)


def test_main_memory_is_a_containers_limit_shared_among_the_ranks(monkeypatch):
    monkeypatch.setattr(memory.proclimits, "get_memory_budget", lambda: SimpleNamespace(limit=8e9))
    monkeypatch.setattr(memory.psutil, "swap_memory", lambda: SimpleNamespace(total=2e9))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert [memory.device_memory(torch.device("cpu"), ranks) for ranks in (1, 8)] == [10e9, 5e9]


def test_a_pass_that_may_never_be_full_is_only_warned_of(quick_model, dataset_in, machine, caplog):
    machine(0.5, "cpu")
    assert score(dataset_in["turns"], quick_model, max_tokens=10**8).rows
    assert "--max-tokens" in caplog.text


def test_more_ranks_share_all_but_the_pass(configs):
    size = ModelSize.of(empty_model(configs["Qwen/Qwen2.5-7B-Instruct"]))
    one = MemoryPlan(max_tokens=8192, bfloat16=True)
    alone, shared = estimate(size, one), estimate(size, replace(one, ranks=8))
    assert total(alone.least) == 8 * total(shared.least) == 16 * 7_615_616_512
    assert alone.peak["activations"] == shared.peak["activations"]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "phi3", "gpt2"])
def test_the_hf_samplers_cache_is_counted_with_a_window_or_a_fused_matrix_too(family, tokenizer_with):
    plain_rope = {"rope_parameters": None} if family == "phi3" else {}  # LongRoPE keeps no cache
    model = make(family, max_position_embeddings=512, **plain_rope)
    sampler = TransformersPolicy(
        model, Encoder(tokenizer_with("smollm2")), Sampling(temperature=1, max_new_tokens=1)
    )
    sampler.generate([Job([5] * 400, 1, 0)])
    held = sum(each.nbytes for each in sampler._cache._states.values())
    plan = MemoryPlan(max_tokens=1, bfloat16=False, sampler="hf", concurrency=10**5, max_episode_tokens=400)
    estimated = estimate(ModelSize.of(model), plan).peak["KV cache"] / plan.concurrency
    assert estimated == pytest.approx(held, rel=0.15)


def test_running_out_is_explained(quick_model, dataset_in, toy_recipe, tmp_path, monkeypatch):
    def too_much(*args, **kwargs):
        torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(Forward, "forward", too_much)
    with pytest.raises(CopeError, match=r"(?s)Ran out of memory.*--gradient-checkpointing"):
        fit(dataset_in["turns"], quick_model, tmp_path / "fit", max_tokens=10**6)
    monkeypatch.setattr(TransformersPolicy, "sample", too_much)
    with pytest.raises(CopeError, match="Ran out of memory"):
        train(toy_recipe, tmp_path / "train")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", too_much)
    with pytest.raises(CopeError, match="Ran out of memory"):
        score(dataset_in["turns"], quick_model)


def test_every_family_has_a_size(tmp_path):
    for family in [*TEXT, *MULTIMODAL]:
        model = make(family)
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(tmp_path)
        size = ModelSize.of(empty_model(tmp_path))
        assert 0 < size.in_language_model <= size.parameters == model.num_parameters(), family
        assert size.active_features > 0, family
