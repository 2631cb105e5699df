import ast
import inspect
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import docstring_parser
import pytest

import cope_data
import cope_envs
import cope_train
from cope_cli.commands import load_commands
from cope_cli.main import main
from tests.logs import record, six_tasks, write_log

PROJECT = Path(__file__).parents[2]


@pytest.fixture
def cope(tmp_path, monkeypatch, capsys):
    """Run a command line in an empty folder, and return its status, output and error output."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = main(shlex.split(line))
        return status, *capsys.readouterr()

    return run


def test_the_whole_job_from_the_command_line(cope):
    def printed(line):
        status, out, err = cope(line)
        assert status == 0, err
        return out

    assert "of 120 episodes" in printed(
        "collect helpdesk --policy expert:0.3 --tasks 60 --group 2 --out store"
    )
    audit = json.loads(printed("audit store --json --html audit.html"))
    assert audit["episodes"] == sum(kind["episodes"] for kind in audit["kinds"].values()) == 120
    assert audit["successes"] == sum(kind["successes"] for kind in audit["kinds"].values())
    assert "Added 120 episodes" in printed("import store --out copy")
    assert "list layout" in printed(
        "build copy --out dataset --actions 2 --balance uniform --val-fraction 0.2 --seed 1"
    )
    assert "Trained 2 steps" in printed("fit dataset --model tiny --out model --steps 2")
    assert "next 2 actions" in printed("show dataset --model model")
    score = json.loads(printed("score dataset --model model --json"))
    assert score["split"] == "validation" and min(score["rows"], score["tokens"], score["nll"]) > 0
    assert "by actions ahead" in printed("score dataset --model model --split train --limit 2")
    played = printed(
        "eval helpdesk --policy hf:model --tasks 3 --repeats 2 --max-new-tokens 2 --set max_steps=2 --json"
    )
    assert json.loads(played)["episodes"] == 6


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("audit missing.jsonl", "missing.jsonl does not exist"),
        ("import good.jsonl torn.jsonl --out new/store", "torn.jsonl, line 2"),
        ("build torn.jsonl --out new/dataset", "torn.jsonl, line 2"),
        ("audit torn.jsonl --html new/audit.html", "torn.jsonl, line 2"),
        ("audit unjudged.jsonl", "has an outcome"),
        ("build failures.jsonl --out new", "no success"),
        ("build good.jsonl --out new --mixed-groups-only", "--mixed-groups-only left no success"),
        ("build good.jsonl --out new --require-tool-call", "--require-tool-call left no row"),
        ("build good.jsonl --out new --tools missing.json", "missing.json"),
        ("build good.jsonl --out new --actions 0", "--actions must be at least 1"),
        ("build good.jsonl --out new --val-fraction 10", "--val-fraction"),
        ("build good.jsonl --out new --layout table", "table"),
        ("build good.jsonl --out good.jsonl", "is a file"),
        ("build good.jsonl --out mine --overwrite", "notes.txt"),
        ("build good.jsonl --out dataset", "--overwrite"),
        ("import good.jsonl --out mine", "notes.txt"),
        ("import good.jsonl --out dataset", "other than an episode store"),
        ("collect helpdesk --policy expert --out mine", "notes.txt"),
        ("fit dataset --model tiny --out mine", "notes.txt"),
        ("demo --out mine", "notes.txt"),
        ("audit good.jsonl --html good.jsonl", "not a page of `cope audit`"),
        ("audit dataset", "is a built dataset"),
        ("audit mine", "no episodes"),
        ("collect nowhere --policy expert --out new", "no env 'nowhere'"),
        ("collect no_module:Env-v0 --policy expert --out new", "no_module"),
        ("collect CartPole-v1 --policy expert --out new", "TextEnv"),
        ("collect helpdesk --policy oracle --out new", "no policy 'oracle'"),
        ("eval helpdesk --policy expert:30", "between 0 and 1"),
        ("eval helpdesk --policy hf:mine --out new", "holds no model"),
        ("eval helpdesk --policy expert --set spilt=test", "split, max_steps"),
        ("eval helpdesk --policy expert --set split=dev", "validation"),
        ("eval helpdesk --policy expert --set split", "KEY=VALUE"),
        ("eval helpdesk --policy expert --tasks many", "many"),
        ("fit good.jsonl --model tiny --out new", "not a dataset"),
        ("fit dataset --model ./missing --out new", "Cannot load ./missing"),
        ("score dataset --model tiny", "Only `cope fit`"),
        ("score dataset --model tiny --split validation", "no 'validation' split"),
        ("show dataset --row 99", "no row 99"),
        ("fetch nowhere", "no env 'nowhere'"),
        ("fetch alfworld --from missing.zip", "missing.zip does not exist"),
        ("fetch webshop --from mine", "does not hold items_shuffle_1000.json"),
        ("play alfworld --set data_dir=mine", "cope fetch alfworld"),
        ("play helpdesk --task 99999", "no task '99999'"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2_and_writes_nothing(line, words, cope, tmp_path):
    cope_data.build(write_log(tmp_path / "good.jsonl", six_tasks()), "dataset", val_fraction=0)
    write_log(tmp_path / "failures.jsonl", [record(success=False)])
    write_log(tmp_path / "unjudged.jsonl", [record(success=None)])
    (tmp_path / "torn.jsonl").write_text(json.dumps(record()) + '\n{"messages": [')
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = everything()
    status, out, err = cope(line)
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and err.count("error: ") == 1 and words in err
    assert everything() == before


def test_names_stay_text_in_the_terminal(cope, tmp_path):
    write_log(tmp_path / "log.jsonl", [record(kind="[red]a[/]"), record(kind="\x1b[2J", success=False)])
    _, out, err = cope("audit log.jsonl")
    assert "[red]a[/]" in out
    assert "\x1b" not in out + err


def test_the_build_script_is_the_build_command(tmp_path):
    log = write_log(tmp_path / "log.jsonl", six_tasks())
    script = [sys.executable, PROJECT / "scripts/build_dataset.py", log, "--out", tmp_path / "out"]
    assert [subprocess.run(script, capture_output=True).returncode for _ in range(2)] == [0, 2]
    assert list(tmp_path.glob("out/data/train-00000-*.parquet"))


def test_without_torch_the_data_commands_work_and_the_others_name_the_extra(tmp_path):
    program = """if True:
        import sys
        sys.modules.update(torch=None, transformers=None)
        from cope_cli.main import main
        sys.exit(str([main(line.split()) for line in sys.argv[1:]]))
    """
    working = ["collect helpdesk --policy expert --tasks 9 --out s", "audit s", "build s --out d", "show d"]
    failing = ["fit d --model tiny --out m", "show d --model m", "eval helpdesk --policy hf:m", "demo"]
    run = subprocess.run(
        [sys.executable, "-c", program, *working, *failing], cwd=tmp_path, capture_output=True
    )
    assert run.stderr.decode().endswith("[0, 0, 0, 0, 2, 2, 2, 2]\n")
    assert run.stderr.count(b'pip install ".[train]"') == 4


@pytest.mark.parametrize("package", [cope_data, cope_envs, cope_train])
def test_every_public_name_resolves_and_is_documented(package):
    """From the source, since a NamedTuple or a dataclass makes up a `__doc__` where it has none."""
    for name in package.__all__:
        [definition] = ast.parse(inspect.getsource(getattr(package, name))).body
        assert ast.get_docstring(definition), name


@pytest.mark.parametrize("package", [cope_data, cope_envs, cope_train])
def test_every_public_function_shows_and_explains_each_of_its_arguments(package):
    for function in filter(inspect.isfunction, (getattr(package, name) for name in package.__all__)):
        explained = {
            each.arg_name for each in docstring_parser.parse(function.__doc__).params if each.description
        }
        parameters = inspect.signature(function).parameters.values()
        assert {each.name for each in parameters} == explained, function.__name__
        assert all(each.annotation not in (each.empty, Any) for each in parameters), function.__name__


def test_help_may_stand_before_a_command():
    program = "from cope_cli.main import main; main(['--help', 'build'])"  # with no command imported yet
    assert "cope build --out" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_the_overview_lists_every_command_in_its_own_words_and_imports_nothing():
    program = "import sys; from cope_cli.main import main; main(['--help']); sys.exit('rich' in sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    listed = dict(re.findall(r"^  (\w+) +(.*)", printed, re.M))
    app = load_commands()
    assert set(listed) == {name for name in app if not name.startswith("-")}
    assert [name for name, words in listed.items() if not app[name].help.startswith(words)] == []
