"""A program that follows a release's docs keeps working: their examples run unchanged."""

import inspect
import json
import pkgutil
import re
import shlex
import sys
from importlib.metadata import EntryPoint, EntryPoints
from operator import attrgetter
from pathlib import Path

import datasets
import gymnasium as gym
import pytest

import cope_envs
from cope_cli.commands import load_commands
from cope_cli.main import main
from cope_data.logs import formats
from cope_envs import specs
from cope_train.online.recipe_files import load_recipe

HERE = Path(__file__).parent
PAGES = dict(
    re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", (HERE / "docs-0.1.0.md").read_text("utf-8"), re.S | re.M)
)
NAMES = json.loads((HERE / "names-0.1.0.json").read_text("utf-8"))
DATA = {"alfworld": "alfworld/new", "webshop": "webshop"}


def blocks(language, text):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def commands(text):
    lines = "".join(blocks("sh", text)).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("cope ")]


def is_run_by_test_docs(page):
    today = HERE.parents[1] / "docs" / f"{page}.md"
    return today.exists() and blocks("python", today.read_text("utf-8")) == blocks("python", PAGES[page])


@pytest.fixture(autouse=True)
def _leaving_no_trace(tmp_path, monkeypatch):
    """The examples run in this process, which spares importing torch for each page."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COPE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(formats, "_registered", {})
    yield
    gym.registry.pop("Sums-v0", None)
    sys.modules.pop("sums", None)


@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if blocks("python", text) and not is_run_by_test_docs(page)]
)
def test_its_python_runs(page, request):
    if page in DATA:
        cope_envs.fetch(page, request.getfixturevalue("test_data") / DATA[page])
    names = {"__name__": "__main__"}
    exec("\n".join(blocks("python", PAGES[page])), names)
    if "env" in names:
        names["env"].close()


def test_its_commands_parse():
    lines = commands("".join(PAGES.values()))
    assert len(lines) > 20
    for words in lines:
        load_commands().parse_args(words, exit_on_error=False)


def test_its_commands_play_an_env_of_ones_own(tmp_path, monkeypatch):
    Path("sums.py").write_text(blocks("python", PAGES["environments"])[1])
    monkeypatch.syspath_prepend(tmp_path)
    assert [main(words) for words in commands(PAGES["environments"])] == [0, 0, 0]


def test_its_recipe_loads():
    Path("recipe.toml").write_text(*blocks("toml", PAGES["online"]))
    recipe = load_recipe("recipe.toml", {})
    assert (recipe.env, recipe.balance, recipe.eval.every) == ("alfworld", "tasks", 5)


def test_its_flags_parameters_and_recipe_keys_are_all_there():
    for command, flags in NAMES["flags"].items():
        arguments = load_commands()[command].assemble_argument_collection()
        known = {name for argument in arguments for name in argument.names}
        assert set(flags.split()) <= known, command
    for name, parameters in NAMES["parameters"].items():
        positional, _, keywords = (part.split() for part in parameters.partition("*"))
        signature = inspect.signature(pkgutil.resolve_name(name))
        bound = signature.bind_partial(*positional, **{each: each for each in keywords}).arguments
        assert all(bound.get(each) == each for each in positional + keywords), name
    attrgetter(*NAMES["recipe"].split())(load_recipe("helpdesk", {}))


class Saying(cope_envs.Policy):
    def __init__(self, words, sampling):
        assert (sampling.temperature, sampling.max_new_tokens, sampling.extra_body) == (0.5, 7, {})
        self.words = words

    async def act(self, messages, tools, env, rng):
        return cope_envs.Reply({"role": "assistant", "content": self.words})


def test_a_policy_scheme_gets_the_text_after_the_colon_and_the_sampling(monkeypatch, capsys):
    installed = EntryPoints([EntryPoint("say", f"{__name__}:Saying", "cope.policies")])
    monkeypatch.setattr(specs, "entry_points", installed.select)
    line = "eval helpdesk --policy say:refuse --tasks 20 --temperature 0.5 --max-new-tokens 7 --json"
    assert main(line.split()) == 0
    kinds = json.loads(capsys.readouterr().out)["kinds"]
    assert (kinds["change"]["success_rate"], kinds["no_change"]["success_rate"]) == (0, 1)
