"""Large logs are read in blocks, by real worker processes. That must change nothing but the time."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

from cope_data import InputError, audit, build, import_logs, read_episodes, register_reader
from cope_data.encoded import EncodedMessages, decoded
from cope_data.logs import formats, sources
from cope_data.logs.containers import opening
from cope_data.logs.settings import ReadSettings
from cope_data.logs.sources import Source
from scripts import bench_build
from tests.logs import agent, record, tool_record, user, write_log

PROJECT = Path(__file__).parents[2]
RECORDS = [
    record(f"go {n}", "look", success=n % 3 > 0, task_id=n // 4, kind="aAb"[n // 4 % 3]) for n in range(200)
]
LINES = list(map(json.dumps, RECORDS))
ODD_LINES = {
    20: "",
    30: json.dumps(RECORDS[0], indent=1),
    40: LINES[1] + LINES[2],
    50: json.dumps(record("half \ud83d", task_id="x", score=float("nan"))),
    60: f"{LINES[1]}\r{LINES[2]}",
    70: "[\n" + ",\n".join(LINES[:30]) + "\n]",
    80: json.dumps(tool_record(f"hf_{'a' * 34}", task_id="y"), ensure_ascii=False),
    90: json.dumps({"messages": [agent("Hi!"), user("Go."), agent("go")], "success": True, "task_id": "z"}),
    100: "\n".join(json.dumps(record("go", act, success=False, id=1, task_id="z")) for act in "aab"),
    120: LINES[3][:50],
    140: json.dumps({"messages": 3, "success": True}),
}


@pytest.fixture
def cores(monkeypatch):
    """Have even a small log read in blocks, on so many cores."""

    def use(number):
        monkeypatch.setattr(opening, "_BLOCK_BYTES", 1000)
        monkeypatch.setattr(sources, "_BYTES_FOR_WORKERS", 0)
        monkeypatch.setattr(pa, "cpu_count", lambda: number)

    return use


@pytest.fixture
def odd_log(tmp_path):
    lines = (ODD_LINES.get(number, line) for number, line in enumerate(LINES))
    (log := tmp_path / "log.jsonl").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    return log


def workers(pid=None):
    return [child for child in psutil.Process(pid).children() if "serve()" in " ".join(child.cmdline())]


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_dataset_and_its_warnings_are_the_same_on_any_number_of_cores(odd_log, cores, tmp_path):
    whole = build(odd_log, tmp_path / "whole", skip_bad=True)
    assert whole.secrets and sum(warning.startswith("Skipped") for warning in whole.warnings) == 2
    assert any(warning.startswith("Left out 1 duplicate") for warning in whole.warnings)
    for number in (1, 2):
        cores(number)
        in_blocks = build(odd_log, tmp_path / str(number), skip_bad=True)
        assert (files(in_blocks.path), in_blocks.warnings) == (files(whole.path), whole.warnings)
    assert not workers()


def test_so_are_a_store_an_audit_and_the_first_error(odd_log, cores, tmp_path):
    whole = audit(odd_log, skip_bad=True).to_dict()
    with pytest.raises(InputError, match=r"log.jsonl, line \d+, column") as first:
        list(read_episodes(odd_log))
    cores(1)
    assert audit(odd_log, skip_bad=True).to_dict() == whole
    stored = import_logs(odd_log, tmp_path / "store", skip_bad=True).store
    assert list(stored) == list(read_episodes(odd_log, skip_bad=True))
    with pytest.raises(InputError) as again:
        audit(odd_log)
    assert str(again.value) == str(first.value)


def test_flags_and_readers_that_need_the_records_still_get_them(cores, tmp_path, monkeypatch):
    cores(1)
    late = [each | {"meta": {"sort": "late"}} for each in RECORDS[100:]]
    log = write_log(tmp_path / "late.jsonl", RECORDS[:100] + late)
    assert "late" in audit(log, kind_from="meta.sort").mix.kinds
    assert list(audit(log, kind_from=lambda episode: type(episode.messages).__name__).mix.kinds) == ["tuple"]
    unnamed = write_log(tmp_path / "unnamed.jsonl", [record(item_id=n // 100) for n in range(200)])
    assert "If `item_id` names the task" in " ".join(audit(unnamed).warnings)
    monkeypatch.setattr(formats, "_registered", {})
    register_reader("a closure", lambda _: True, lambda fields: fields | {"kind": "own"})
    cores(2)
    assert list(audit(log).mix.kinds) == ["own"]


def test_a_killed_worker_changes_no_episode(cores, tmp_path, caplog):
    cores(2)
    source = Source(write_log(tmp_path / "log.jsonl", RECORDS * 3), ReadSettings())
    with source.scan() as episodes:
        read = [next(episodes) for _ in range(10)]
        workers()[0].kill()
        read += episodes
        assert not workers()
    assert sum(isinstance(episode.messages, EncodedMessages) for episode in read) > 590
    assert list(map(decoded, read)) == list(source)
    assert "A worker process was lost" in caplog.text


def test_an_interrupt_leaves_no_worker_and_no_output(cores, tmp_path):
    def interrupt(episode):
        assert len(workers()) == 2
        raise KeyboardInterrupt

    cores(2)
    with pytest.raises(KeyboardInterrupt) as still_held:  # as a notebook holds the last traceback
        build(log := write_log(tmp_path / "log.jsonl", RECORDS), tmp_path / "out", kind_from=interrupt)
    assert still_held.traceback and not workers() and list(tmp_path.iterdir()) == [log]


UNGUARDED = """
from cope_data._util.processes import ProcessPool

print("started")
with ProcessPool(2) as pool:
    print(next(pool.map(abs, range(-7, 99))), flush=True)
    input()
"""


def test_workers_do_not_rerun_a_script_and_end_when_it_is_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(PROJECT)!r}){UNGUARDED}"
    )
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, script], text=True, **pipes) as parent:
        assert [parent.stdout.readline(), parent.stdout.readline()] == ["started\n", "7\n"]
        started = workers(parent.pid)
        parent.kill()
    assert len(started) == 2
    for _ in range(600):  # an orphan stays a zombie where nothing reaps it
        if not (
            started := [each for each in psutil.wait_procs(started, 0.1)[1] if each.status() != "zombie"]
        ):
            break
    assert not started


def test_the_benchmark_still_runs(tmp_path, capsys):
    bench_build.compare(tmp_path / "log.jsonl", 40, "text", repeats=1, scale=1)
    bench_build.long_episode(tmp_path / "log.jsonl", 3)
    assert "times as fast" in capsys.readouterr().out
