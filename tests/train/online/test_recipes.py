import subprocess
import sys
from dataclasses import fields
from unittest.mock import Mock

import pytest

from cope_data import CopeError, InputError
from cope_data._util.arguments import field_docs
from cope_train import train
from cope_train.online.recipe import TABLES
from cope_train.online.recipe_files import load_recipe
from tests.train.architectures import make

PUBLISHED = {
    # size, tasks, group, mini-batch, turns, evaluation's turns, tokens a turn and an episode, KL, steps
    "alfworld": ("7B", 16, 8, 2, 20, 30, 512, 9216, 0.001, 100),
    "webshop": ("7B", 16, 8, 8, 15, 15, 512, 10240, 0.001, 200),
    "scienceworld": ("7B", 16, 8, 8, 20, 30, 512, 10240, 0.001, 300),
    "appworld": ("14B", 16, 8, 16, 30, 30, 1024, 24576, 0.01, 100),
    "tau2": ("7B", 32, 5, 16, 50, 50, 1024, 24576, 0.001, 50),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_shipped_recipe_has_the_published_settings(name):
    r = load_recipe(name, {})
    turns = (env.settings["max_steps"] for env in (r.training_env, r.held_out_env))
    batch = (r.model.split("-")[1], r.tasks, r.group, r.minibatch_tasks)
    assert (*batch, *turns, r.max_new_tokens, r.max_episode_tokens, r.kl_coef, r.steps) == PUBLISHED[name]
    assert (r.lr, r.entropy_coef, r.temperature, r.auxiliary_coef, r.actions) == (1e-6, 0.001, 1, 0.01, 3)


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"stepz": 3}, "no key 'stepz'. Did you mean steps?"),
        ({"eval.evry": 3}, "Did you mean eval.every?"),
        ({"top_p": 0.9}, "log-probabilities differ"),
        ({"data_dir": "x"}, "env_settings.data_dir"),
        ({"env.max_steps": 3}, "go under env_settings"),
        ({"steps": 0}, "steps cannot be 0"),
        ({"steps": 2.5}, "steps cannot be 2.5"),
        ({"lr": "fast"}, "lr cannot be 'fast'"),
        ({"lr": float("nan")}, "lr cannot be nan"),
        ({"temperature": 0}, "temperature cannot be 0"),
        ({"eval.repeats": -1}, "eval.repeats cannot be -1"),
        ({"reduction": "mean"}, r"reduction \(one of paper, tokens\) cannot be 'mean'"),
        ({"max_tokens": 0}, "max_tokens must be at least 1, got 0"),
        ({"auxiliary": "none", "imitation_coef": 1}, "imitation_coef must be 0"),
        ({"minibatch_tasks": 99}, "a step has 16 tasks"),
        ({"group": 1, "auxiliary": "none"}, "no advantage"),
        ({"method": "self-train", "auxiliary": "none", "imitation_coef": 0}, "no loss left"),
        ({"sampling": "hard"}, r"sampling \(one of adaptive, uniform\) cannot be 'hard'"),
        ({"balance": "evenly"}, "tasks, uniform, none"),
        ({"balance": {"chnage": 1, "no_change": 1}}, "the kinds are change, no_change"),
        ({"tasks": 7000}, "6,000 tasks to train on"),
        ({"env": "helpdsk"}, "no env 'helpdsk'"),
        ({"env_settings.max_step": 3}, "Its settings are: split, max_steps"),
        ({"eval.env_settings.split": "held"}, "split is one of"),
        ({"trackers": ["tensorbored"]}, "no tracker 'tensorbored'"),
        ({"trackers": ["dvclive"]}, "pip install dvclive"),
        ({"sampler": "vllm"}, r"\[vllm\]"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_loaded_or_written(
    overrides, complaint, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(CopeError, match=complaint):
        train("helpdesk", tmp_path / "run", model="/no/such/model", **overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("table", TABLES.values())
def test_every_key_is_explained(table):
    texts = field_docs(table)
    assert [field.name for field in fields(table) if not texts.get(field.name)] == []


@pytest.mark.parametrize(
    ("keys", "coefs"),
    [
        ({}, {"forecast": 0.01}),
        ({"auxiliary": "none"}, {}),
        ({"auxiliary": "imitate", "auxiliary_coef": 1}, {"imitation": 1}),
        ({"auxiliary": "observe", "forecast_coef": 0.1}, {"forecast": 0.1, "observation": 0.01}),
        ({"method": "self-train", "auxiliary_coef": 0.1}, {"imitation": 1, "forecast": 0.1}),
        ({"method": "self-train", "auxiliary": "none", "group": 1}, {"imitation": 1}),
        ({"forecast_coef": 0, "imitation_coef": 1}, {"imitation": 1}),
    ],
)
def test_each_auxiliary_loss_has_its_coefficient(keys, coefs):
    assert load_recipe("helpdesk", keys).auxiliary_coefs == coefs


def test_a_file_extends_another_and_set_goes_over_both(tmp_path):
    (tmp_path / "base.toml").write_text("extends = 'tau2'\n[env_settings]\ndomain = 'airline'\n")
    (tmp_path / "mine.toml").write_bytes(b"\xef\xbb\xbfextends = 'base.toml'\r\nlr = '2e-6'\r\nsteps = 3\r\n")
    recipe = load_recipe(tmp_path / "mine.toml", {"steps": 4, "env_settings.max_steps": 9})
    assert (recipe.lr, recipe.steps, recipe.group) == (2e-6, 4, 5)
    assert recipe.env_settings == {"domain": "airline", "customer": "openai:gpt-4o-mini", "max_steps": 9}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"model = tiny", r"mine.toml is not TOML.*line 1"),
        ("model = 'tiny'".encode("utf-16"), "Save it as UTF-8"),
        (b"model = 'tiny'", "missing required field `env`"),
        (b"[eval]\nevery = 2\nlr = 1", "lr must stand above"),
        (b"extends = 'mine.toml'", "extends itself"),
        (b"extends = 'helpdsk'", "one of .*alfworld, .*appworld, helpdesk"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(content, complaint, tmp_path):
    (tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(InputError, match=complaint):
        load_recipe(tmp_path / "mine.toml", {})


def test_the_command_refuses_a_typo_without_importing_torch():
    check = (
        "import sys; from cope_cli.main import main; "
        "assert main('train helpdesk --out x --set stepz=1'.split()) == 2; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_what_vllm_cannot_do_is_refused_before_any_weights_are_read(toy_recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cope_train.samplers.vllm", Mock())  # as if vLLM were installed
    with pytest.raises(InputError, match=r"vllm\.tensor_parallel_size must be 1"):
        train(toy_recipe, tmp_path / "run", sampler="vllm", vllm={"tensor_parallel_size": 2})
    make("qwen3_moe").config.save_pretrained(tmp_path / "experts")
    with pytest.raises(InputError, match="cannot take new weights for experts"):
        train(toy_recipe, tmp_path / "run", sampler="vllm", model=str(tmp_path / "experts"))
    assert not (tmp_path / "run").exists()
