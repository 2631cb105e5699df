"""Real vLLM, in a Python of its own. docs/architecture.md says how to make one without a GPU."""

import os
import socket
import subprocess
import textwrap

import pytest
import torch
from transformers import AutoModelForCausalLM

from cope_data import Store
from cope_data.analysis.run_logs import RunLog
from tests.train.online.equations import scores

pytestmark = pytest.mark.slow

_ON_LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_ENGINE = {"enforce_eager": True, "block_size": 32}


def run(*arguments):
    if not (python := os.environ.get("COPE_TEST_VLLM_PYTHON")):
        pytest.skip("needs vLLM: set COPE_TEST_VLLM_PYTHON to a Python that has it and CoPE")
    environment = os.environ | _ON_LOOPBACK | {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCH_COMPILE_DISABLE": "1"}
    subprocess.run([python, *map(str, arguments)], check=True, env=environment)


def script(folder, text):
    """It has no `__main__` guard, and notes each time that it is run."""
    path = folder / "script.py"
    path.write_text(f"open({str(folder / 'runs')!r}, 'a').write('x')\n{textwrap.dedent(text)}")
    return path


@pytest.fixture
def start(tokenizer_with, small_model, tmp_path):
    tokenizer = tokenizer_with("smollm2")
    model = small_model(
        len(tokenizer), hidden_size=256, max_position_embeddings=1024, tie_word_embeddings=True
    )
    for weights in model.parameters():
        weights.detach().mul_(0.2 if weights.ndim == 2 else 1)
    model.generation_config.update(do_sample=True, top_k=1)  # which must not apply
    model.save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    return tmp_path / "start"


def gap(episodes, model, temperature):
    model = AutoModelForCausalLM.from_pretrained(model)
    samples = [turn.sample for episode in episodes for turn in episode.turns]
    gaps = [
        scores(model, s.prompt_ids, s.token_ids, temperature)[0] - torch.tensor(s.logprobs) for s in samples
    ]
    return torch.cat(gaps).abs().mean().item()


@pytest.mark.parametrize(("lora_rank", "ranks"), [(None, 1), (4, 2)])
def test_its_logprobs_follow_the_updated_weights_also_after_resuming(
    lora_rank, ranks, toy_recipe, start, tmp_path
):
    out = tmp_path / "run"
    keys = {
        "model": str(start),
        "sampler": "vllm",
        "vllm": _ENGINE,
        "temperature": 0.7,
        "lora_rank": lora_rank,
    }
    twice = f"""
        import gc
        import cope_train
        for steps in (2, 3):
            cope_train.train({str(toy_recipe)!r}, {str(out)!r}, steps=steps, lr=0.003, **{keys!r})
            gc.collect()
            assert "QKVParallelLinear" not in {{type(each).__name__ for each in gc.get_objects()}}
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    run(*launch.split() if ranks > 1 else (), script(tmp_path, twice))
    assert (tmp_path / "runs").read_text() == "x" * ranks
    assert [line["logprob_gap"] < 1e-3 for line in RunLog.read(out).metrics] == [True] * 3
    by_step = [[e for e in Store(out / "episodes") if e.training_step == step] for step in (1, 2, 3)]
    assert [gap(episodes, start, 0.7) > 0.02 for episodes in by_step] == [False, True, True]


def test_it_is_a_policy_too_in_float32_on_a_cpu(start, tmp_path):
    twice = f"""
        import cope_envs
        for store in ("first", "second"):
            out = {str(tmp_path)!r} + "/" + store
            cope_envs.collect("helpdesk", "vllm:{start}", out, tasks=2, max_new_tokens=3, temperature=0.7)
    """
    run(script(tmp_path, twice))
    assert (tmp_path / "runs").read_text() == "x"
    for store in (Store(tmp_path / "first"), Store(tmp_path / "second")):
        assert len(store) == 2
        assert gap(store, start, 0.7) < 1e-3
