"""Outcomes that are kept apart from the episodes."""

import json

import pandas as pd
import polars as pl
import pytest

from cope_cli.main import main
from cope_data import InputError, Store, build, import_logs, read_episodes
from tests.logs import record, write_log

LOG = [record(success=None, task_id=task, id=f"e{n}") for n, task in enumerate("abc")]
ROWS = [{"task_id": task, "success": task != "b"} for task in "abc"]


def outcomes(source, **flags):
    return [episode.success for episode in read_episodes(source, **flags)]


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1))
    return path


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps({"run": 3, "results": ROWS}),
        "Instance ID;Resolved\r\na;TRUE\r\nb;FALSE\r\nc;TRUE\r\n",
        "episode_id,task_id,reward\ne0,x,1\ne1,x,0\ne2,x,1\n",
        "id,passed\ne0,yes\ne1,no\ne2,yes\n",
        "id,passed\na,yes\nb,no\nc,yes\n",
        '{"a": true, "b": false, "c": 1}',
        '{"e0": {"success": true}, "e1": {"success": false}, "e2": {"success": true}}',
        '["a", "c"]',
        "\ufeffe0\r\n\r\ne2\r\n",
        "instance_id\na\nc\n",
        '{"resolved": ["a", "c"], "no_logs": []}',
        '{"resolved_ids": ["a", "c"], "unresolved_ids": [], "empty_patch_ids": ["b"]}',
    ],
)
def test_a_file_of_outcomes_is_joined_by_task_or_episode(text, tmp_path, caplog):
    (given := tmp_path / "given").write_text(text, encoding="utf-8")
    write_log(tmp_path / "log", LOG)
    out = tmp_path / "store"
    assert main(["import", str(tmp_path), "--out", str(out), "--outcomes", str(given)]) == 0
    assert [episode.success for episode in Store(out)] == [True, False, True]
    assert not caplog.text


@pytest.mark.parametrize("given", [ROWS, pl.DataFrame(ROWS), pd.DataFrame(ROWS), {"a", "c"}])
def test_outcomes_given_in_python_replace_a_stores_own(given, tmp_path):
    store = import_logs([entry | {"success": False} for entry in LOG], tmp_path).store
    assert outcomes(store, outcomes=given) == [True, False, True]


def test_the_flags_for_outcomes_apply_to_the_table():
    graded = [{"task": "a", "grade": 9}, {"task": "b", "grade": 3}]
    assert outcomes(LOG, outcomes=graded, success_field="grade", success_reward=5) == [True, False, None]


def test_what_fits_only_in_part_is_warned_of(caplog):
    assert outcomes([*LOG, LOG[0] | {"id": "e3"}], outcomes={"a": True, "z": False}) == [
        True,
        None,
        None,
        True,
    ]
    assert all(
        words in caplog.text for words in ("fits 1 id", "no outcome for 2 episodes", "Several episodes")
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["x", "y"], r"No id in `outcomes` \('x', 'y'\) is that of a task .*'a', 'b', 'c'"),
        ([*ROWS, {"task_id": "a", "success": False}], "item 4: 'a' has two outcomes"),
        (["a", "e1"], "may be tasks' or episodes'"),
        ([{"name": "a", "success": True}], "item 1: .*no `task_id` or `episode_id`"),
        ([{"task_id": "a", "grade": 1}], "item 1: .*--success-field"),
        ({"a": 0.5}, "--success-reward"),
        ("missing.csv", "missing.csv, given with --outcomes"),
    ],
)
def test_outcomes_that_fit_nothing_or_are_ambiguous_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        outcomes(LOG, outcomes=given)


def trajectories(folder):
    for task in "ab":
        save(folder / task / f"{task}.json", record(f"run {folder}", success=None, task_id=task))
    return folder


@pytest.mark.parametrize(
    "reports",
    [
        {"logs/a/report.json": {"resolved": True}, "logs/b/report.json": {"b": {"resolved": False}}},
        {
            "x/report.json": {"a": {"resolved": True}},
            "y/report.json": {"instance_id": "b", "resolved": False},
        },
        {"model.run.json": {"resolved_instances": 1, "resolved_ids": ["a"], "error_ids": ["b"]}},
        {"report.json": {"resolved": 1, "ids_resolved": ["a"], "ids_unresolved": ["b"]}},
        {"results/results.json": {"no_generation": [], "resolved": ["a"]}},
    ],
)
def test_reports_among_the_logs_are_joined_without_a_word(reports, tmp_path, caplog):
    trajectories(tmp_path / "trajs")
    for name, report in reports.items():
        save(tmp_path / name, report)
    save(tmp_path / "preds.json", {"a": {"model_patch": "diff"}})
    (tmp_path / "trajs/a/run_instance.log").write_text("Started.")
    assert outcomes(tmp_path) == [True, False]
    assert not caplog.text


@pytest.mark.parametrize("layout", [("{}/trajs", "{}/logs"), ("trajs/{}", "logs/{}")])
def test_each_run_gets_its_own_reports_and_an_ungraded_run_none(layout, tmp_path):
    for run in "123":
        trajectories(tmp_path / layout[0].format(run))
    for run, resolved in (("1", True), ("2", False)):
        save(tmp_path / layout[1].format(run) / "a/report.json", {"resolved": resolved})
    assert outcomes(tmp_path) == [True, None, False, None, None, None]


def test_reports_that_could_be_of_either_run_or_disagree_are_refused(tmp_path):
    runs = [trajectories(tmp_path / "runs" / run) for run in "12"]
    save(tmp_path / "x/a/report.json", {"resolved": True})
    with pytest.raises(InputError, match="task 'a', which fits 2 episodes"):
        outcomes(tmp_path)
    assert outcomes(runs[0], outcomes=tmp_path / "x") == [True, None]
    save(tmp_path / "y/a/report.json", {"resolved": False})
    with pytest.raises(InputError, match="disagree on task 'a'"):
        outcomes([runs[0], tmp_path / "x", tmp_path / "y"])


def test_a_report_overrules_only_the_failure_of_an_agent_that_was_cut_off(tmp_path):
    save(tmp_path / "report.json", {"resolved_ids": ["a", "b"]})
    log = [record(success=False, task_id="a", status="truncated"), record(success=False, task_id="b")]
    assert outcomes(write_log(tmp_path / "output.jsonl", log)) == [True, False]


def test_a_run_in_one_file_finds_the_report_beside_it(tmp_path):
    save(tmp_path / "report.json", {"resolved_ids": ["c"], "unresolved_ids": ["a"]})
    assert outcomes(write_log(tmp_path / "output.jsonl", LOG)) == [False, None, True]


def test_a_failure_that_a_report_overrules_gives_all_its_rows(tmp_path):
    save(tmp_path / "report.json", {"resolved_ids": ["a"]})
    log = [record("look", "edit", "test", success=False, task_id="a", status="truncated")]
    assert build(write_log(tmp_path / "output.jsonl", log), tmp_path / "out").rows == 3
