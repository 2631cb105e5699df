from copy import deepcopy
from random import Random

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)

from cope_data import InputError, Store
from cope_envs import collect, evaluate
from cope_envs.settings import Sampling
from cope_train.samplers import kv_cache
from cope_train.samplers.base import Job
from cope_train.samplers.hf import TransformersPolicy
from cope_train.tokenize.encoder import Encoder
from tests.train.architectures import make
from tests.train.conftest import SMOLLM2


def episodes(model, out, **settings):
    collect(
        "helpdesk",
        f"hf:{model}",
        out,
        **{"tasks": 4, "max_new_tokens": 5, "env_settings": {"max_steps": 2}} | settings,
    )
    return sorted(Store(out), key=lambda episode: episode.id)


@pytest.fixture
def opinionated_model(model_folder, tmp_path):
    """Its own generation settings would change what is sampled."""
    folder = tmp_path / "model"
    folder.mkdir()
    for path in model_folder.iterdir():
        if path.name != "generation_config.json":
            (folder / path.name).write_bytes(path.read_bytes())
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0).save_pretrained(folder)
    return folder


def test_a_turn_keeps_its_tokens_and_their_logprobs_at_the_temperature(opinionated_model, tmp_path):
    model, tokenizer = (
        auto.from_pretrained(opinionated_model) for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    played = episodes(opinionated_model, tmp_path / "store", temperature=0.7)
    assert [len(episode.turns) for episode in played] == [2] * 4
    for episode in played:
        for turn in episode.turns:
            prompt, tokens = list(turn.sample.prompt_ids), list(turn.sample.token_ids)
            history = list(episode.messages[: turn.message])
            assert prompt == tokenizer.apply_chat_template(history, add_generation_prompt=True).input_ids
            assert tokenizer.decode(tokens) == episode.messages[turn.message]["content"]
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            expected = (logits / 0.7).log_softmax(-1)[range(len(tokens)), tokens]
            assert turn.sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert tokens != logits.argmax(-1).tolist()


def test_greedy_episodes_do_not_depend_on_their_batch(model_folder, tmp_path):
    alone, together = (
        episodes(model_folder, tmp_path / str(n), temperature=0, concurrency=n) for n in (1, 4)
    )
    assert [episode.messages for episode in alone] == [episode.messages for episode in together]


def test_a_seed_repeats_sampled_episodes_and_repeats_differ(model_folder, tmp_path):
    first, second = (episodes(model_folder, tmp_path / name, tasks=1, group=2) for name in "ab")
    assert first == second
    assert first[0].messages != first[1].messages


def test_a_retrained_model_is_another_policy(opinionated_model, tmp_path):
    before = episodes(opinionated_model, tmp_path / "before", tasks=1)
    model = AutoModelForCausalLM.from_pretrained(opinionated_model)
    torch.nn.init.normal_(model.lm_head.weight)
    model.save_pretrained(tmp_path / "retrained")
    (tmp_path / "retrained/model.safetensors").replace(opinionated_model / "model.safetensors")
    assert episodes(opinionated_model, tmp_path / "after", tasks=1)[0].id != before[0].id
    with pytest.raises(InputError, match="weights was"):
        episodes(opinionated_model, tmp_path / "before", tasks=1)


def test_a_full_context_ends_the_episode_as_a_failure(model_folder, tmp_path):
    (episode,) = episodes(model_folder, tmp_path, tasks=1, max_new_tokens=512)
    (turn,) = episode.turns
    assert (episode.status, episode.success) == ("truncated", False)
    assert len(turn.sample.prompt_ids) + len(turn.sample.token_ids) == 600


def test_a_real_model_plays(tmp_path):
    result = evaluate(
        "helpdesk", f"hf:{SMOLLM2}", tasks=2, max_new_tokens=8, env_settings={"max_steps": 1}, out=tmp_path
    )
    assert result.overall.episodes == 2
    assert all(episode.turns[0].action for episode in Store(tmp_path))


TEXT = {"vocab_size": 100, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}
GROUPED = {"num_attention_heads": 4}
WINDOWS = TEXT | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
HYBRID = TEXT | MROPE | {"layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
HYBRID |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
VISION = {"hidden_size": 8, "intermediate_size": 8}
SIGLIP = VISION | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32, "patch_size": 16}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 16}
ARCHITECTURES = {
    "qwen2": TEXT | GROUPED,
    "qwen3": TEXT | GROUPED,
    "llama": TEXT | {"mlp_bias": True, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
    "qwen3_moe": TEXT | ROUTED | {"num_experts": 4, "moe_intermediate_size": 8},
    "gpt_oss": WINDOWS | GROUPED | ROUTED | {"num_local_experts": 4},
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3},
    "gemma3": {"text_config": WINDOWS, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    "qwen3_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN_VISION},
    "qwen3_5": {"text_config": HYBRID, "vision_config": QWEN_VISION},
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_uneven_replies_over_many_turns_are_as_if_each_were_alone(architecture, tokenizer_with, monkeypatch):
    settings = ARCHITECTURES[architecture]
    if architecture in ("qwen2", "gemma3"):  # their prompts are read a few tokens at a time
        monkeypatch.setattr(kv_cache, "_MOST_PAIRS", 150)
    kind = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(architecture, **deepcopy(settings)))
    if architecture == "qwen3":
        peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules="all-linear", init_lora_weights=False), model
        )
    for vector in (weights.data for weights in model.parameters() if weights.ndim == 1):
        vector += 0.2 * torch.randn_like(vector)  # or a bias or a norm's weights could be left out unseen
    model.generation_config.eos_token_id = list(range(12))
    sampling = Sampling(temperature=1, max_new_tokens=20)
    sampler = TransformersPolicy(model, Encoder(tokenizer_with("smollm2")), sampling)
    rng, prompts = Random(0), [[50, 51, 52 + n % 3] for n in range(10)]
    for turn in range(3):
        jobs = [Job(prompt, rng.randint(1, 20), rng.getrandbits(32)) for prompt in prompts]
        samples = sampler.generate(jobs)
        assert len({len(sample.token_ids) for sample in samples}) > 2
        for job, sample in zip(jobs, samples, strict=True):
            tokens, draws = list(sample.token_ids), Random(job.seed)
            with torch.no_grad():
                logits = model(torch.tensor([job.prompt + tokens]), use_cache=False).logits
            alone = logits[0, len(job.prompt) - 1 : -1].log_softmax(-1)
            assert tokens == [int((row.exp().cumsum(0) < 1 - draws.random()).sum()) for row in alone]
            assert sample.logprobs == pytest.approx(alone[range(len(tokens)), tokens].tolist(), abs=1e-4)
            assert min(tokens[:-1], default=12) >= 12 and (tokens[-1] < 12 or len(tokens) == job.room)
        # In the second turn the history is rewritten, as some templates do. The first episode ends.
        said = ([*sample.prompt_ids, *sample.token_ids[: 2 if turn else None]] for sample in samples[1:])
        prompts = [tokens + rng.choices(range(50, 99), k=rng.randint(1, 9)) for tokens in said]


@pytest.fixture
def counted(tokenizer_with, small_model):
    """A sampler, and the number of tokens in each of its model's passes."""
    model, read = small_model(100), []
    sampler = TransformersPolicy(
        model, Encoder(tokenizer_with("smollm2")), Sampling(temperature=1, max_new_tokens=1)
    )
    sampler.generate([Job([1], 1, 0)])
    sampler.forget()
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    return sampler, read


def test_a_later_turn_computes_only_what_is_new(counted):
    sampler, read = counted
    first = sampler.generate([Job([*range(20, 90)], 1, seed) for seed in range(4)])
    sampler.generate(
        [Job([*each.prompt_ids, *each.token_ids, *[7] * n], 1, 0) for n, each in enumerate(first)]
    )
    assert read == [70, 1 + 2 + 3 + 4]


def test_what_prompts_and_replies_share_is_computed_once(counted):
    sampler, read = counted
    sampler.generate([Job([*range(20, 90), own, 7], room, 0) for own in range(4) for room in (1, 2, 2)])
    assert read == [70, 4 * 2, 4]


def test_long_prompts_are_read_in_passes_of_a_limited_size(counted, monkeypatch):
    sampler, read = counted
    monkeypatch.setattr(kv_cache, "_MOST_PAIRS", 70 * 30)
    sampler.generate([Job([own] * length, 1, 0) for own, length in enumerate((70, 15, 10))])
    assert read == [30, 30, 10 + 15, 10]


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt_oss"])
def test_the_cache_is_in_bfloat16_under_autocast_and_a_token_copies_none_of_it(family, tokenizer_with):
    model, made = make(family), []
    sampling = Sampling(temperature=1, max_new_tokens=2)
    sampler = TransformersPolicy(model, Encoder(tokenizer_with("smollm2")), sampling, bfloat16=True)
    prompts = [[own] * 120 for own in range(10, 14)]
    sampler.generate([Job(prompt, 1, 0) for prompt in prompts])
    states = sampler._cache._states.values()
    assert {each.dtype for each in states} == {torch.bfloat16}

    class Watched(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if operation in (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default):
                made.append(result.shape)
            return result

    with Watched():
        sampler.generate([Job([*prompt, 7], 1, 0) for prompt in prompts])
    assert made and not [shape for shape in made if {121, model.config.head_dim} <= set(shape[2:])]


def hook_a_layer(model, sampler):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1)


def replace_the_heads_forward(model, sampler):
    model.lm_head.forward = lambda states: 3 * states @ model.lm_head.weight.T


def tune_the_norms(model, sampler):
    peft.inject_adapter_in_model(peft.LNTuningConfig(target_modules=["input_layernorm", "norm"]), model)


def add_lora(model, sampler):
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)


def interrupt_a_pass(model, sampler):
    with model.model.embed_tokens.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        sampler.generate([Job([*range(20, 30)], 1, 0)])


@pytest.mark.parametrize(
    "change", [hook_a_layer, replace_the_heads_forward, tune_the_norms, add_lora, interrupt_a_pass]
)
def test_the_sampler_follows_a_model_that_is_changed_under_it(change, tokenizer_with):
    model, prompt = make("llama", layer_types=None), [*range(20, 30)]
    sampling = Sampling(temperature=1, max_new_tokens=1)
    sampler = TransformersPolicy(model, Encoder(tokenizer_with("smollm2")), sampling)
    sampler.generate([Job([5] * 12, 1, 0)])
    change(model, sampler)
    [sample] = sampler.generate([Job(prompt, 1, 0)])
    own = model(torch.tensor([prompt]), use_cache=False).logits[0, -1].log_softmax(-1)
    assert sample.logprobs[0] == pytest.approx(own[sample.token_ids[0]].item(), abs=1e-4)


def test_float16_weights_are_sampled_under_autocast(tokenizer_with):
    sampling, encoder = Sampling(temperature=0, max_new_tokens=1), Encoder(tokenizer_with("smollm2"))
    exact, rough = (
        TransformersPolicy(model, encoder, sampling, bfloat16=half).generate([Job([*range(20, 30)], 1, 0)])[0]
        for model, half in ((make("llama"), False), (make("llama").half(), True))
    )
    assert rough.logprobs == pytest.approx(exact.logprobs, abs=0.1)
