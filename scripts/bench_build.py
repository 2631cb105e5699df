#!/usr/bin/env python3
"""`cope build --no-resample` against the plain script that people write instead, as whole processes.

python scripts/bench_build.py [--episodes 40000] [--style text|tools] [--repeats 3] [--scale 10]
python scripts/bench_build.py --long-episode 500
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil

STEPS, TRIES, HORIZON = 12, 4, 3
SUCCESS_RATES = {"pick": 0.8, "look": 0.7, "clean": 0.5, "heat": 0.4, "cool": 0.35, "pick_two": 0.25}
THINGS = "apple book bowl candle cloth egg fork kettle knife lettuce mug pan pencil plate soap vase".split()  # noqa: SIM905
PLACES = "armchair bed cabinet countertop desk drawer dresser fridge shelf sinkbasin sofa".split()  # noqa: SIM905
VERBS = ["go to", "go to", "open", "take", "examine", "close", "use"]
SYSTEM = (
    "You act in a house to carry out a task. Each turn you are told what you see. Think briefly about what "
    "is left to do, then take exactly one action. You can go to a place, open or close it, take a thing from "
    "it, move a thing to it, examine a thing, use a lamp, and clean, heat or cool what you hold. You hold "
    "one thing at a time. If nothing happens, the action was not possible there, so try another."
)
REQUEST = "Forecast your next 3 actions, one a line. If the episode ends first, write <end>."

Message = dict[str, Any]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak of the main process, plus that of all its workers together."""

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s {self.cpu_seconds:6.1f} s of CPU {self.megabytes:7,.0f} MB"


def write_log(path: Path, episodes: int, style: str) -> None:
    """Household episodes, four to a task, of which half succeed. Hardly two observations are the same."""
    rng = random.Random(0)
    things = [f"{thing} {number}" for thing in THINGS for number in range(1, 6)]
    places = [f"{place} {number}" for place in PLACES for number in range(1, 13)]

    def step(number: int) -> list[Message]:
        verb, place = rng.choice(VERBS), rng.choice(places)
        thought = f"I still need the {rng.choice(things)}. It may be at the {place}, which I have not tried."
        found = ", a ".join(rng.choices(things, k=rng.randint(3, 14)))
        seen = f"You arrive at {place}. On the {place}, you see a {found}."
        if style == "text":
            said = f"Thought: {thought}\nAction: {verb} {place}"
            return [{"role": "assistant", "content": said}, {"role": "user", "content": seen}]
        function = {"name": verb.replace(" ", "_"), "arguments": json.dumps({"target": place})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        return [
            {"role": "assistant", "content": thought, "tool_calls": [call]},
            {"role": "tool", "content": seen, "tool_call_id": call["id"]},
        ]

    with path.open("w", encoding="utf-8") as file:
        for task in range(episodes // TRIES):
            kind = rng.choice(list(SUCCESS_RATES))
            room = f"You are in a room, and see a {', a '.join(rng.sample(places, 25))}."
            goal = f"{room}\nYour task is to {kind} the {rng.choice(things)}."
            for _ in range(TRIES):
                messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": goal}]
                messages += [message for number in range(STEPS) for message in step(number)]
                success = rng.random() < SUCCESS_RATES[kind]
                record = {"task_id": f"task-{task}", "kind": kind, "success": success, "messages": messages}
                file.write(json.dumps(record) + "\n")


def plain_build(log: Path, out: Path) -> None:
    """The same rows and weights, without splits, checks, a card or a second config."""
    from datasets import Dataset

    tasks, wins, successes = {}, Counter[str](), []
    with log.open(encoding="utf-8") as file:
        for line in file:
            episode = json.loads(line)
            tasks[episode["task_id"]] = episode["kind"]
            if episode["success"]:
                wins[episode["task_id"]] += 1
                successes.append(episode)
    tried, solved = Counter(tasks.values()), Counter(tasks[task] for task in wins)

    rows = []
    request = {"role": "user", "content": REQUEST}
    for number, episode in enumerate(successes):
        task, kind, messages = episode["task_id"], episode["kind"], episode["messages"]
        weight = tried[kind] / len(tasks) * len(wins) / solved[kind] / wins[task]
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        actions = [
            json.dumps(messages[index]["tool_calls"][0]["function"])
            if "tool_calls" in messages[index]
            else messages[index]["content"].rpartition("Action:")[2].strip()
            for index in turns
        ]
        for step, index in enumerate(turns):
            target = actions[step : step + HORIZON]
            said = "\n".join(target if len(target) == HORIZON else [*target, "<end>"])
            rows.append(
                {
                    "prompt": [*messages[:index], request],
                    "completion": [{"role": "assistant", "content": said}],
                    "actions": target,
                    "weight": weight,
                    "episode_id": str(number),
                    "task_id": task,
                    "kind": kind,
                    "step": step,
                }
            )
    Dataset.from_list(rows).to_parquet(out / "train.parquet")


def workers_bytes(pid: int) -> int:
    with suppress(psutil.Error):
        return sum(child.memory_info().rss for child in psutil.Process(pid).children(recursive=True))
    return 0


def run(log: Path, *command: str) -> tuple[Cost, int]:
    """What a build costs as a process of its own, and how many rows it wrote."""
    import pyarrow.parquet as pq

    with tempfile.TemporaryDirectory(dir=log.parent) as out, ThreadPoolExecutor(1) as thread:
        started = perf_counter()
        process = subprocess.Popen(
            [sys.executable, *command, str(log), "--out", out],
            stdout=subprocess.DEVNULL,
            # Python may keep our bytecode, as it has that of installed packages.
            env=os.environ | {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "PYTHONDONTWRITEBYTECODE": ""},
        )
        ended, workers = thread.submit(os.wait4, process.pid, 0), 0
        while not wait([ended], timeout=0.25).done:
            workers = max(workers, workers_bytes(process.pid))
        _, status, usage = ended.result()
        seconds = perf_counter() - started
        if status:
            sys.exit(f"{' '.join(command)} failed.")
        files = [path for path in Path(out).rglob("*.parquet") if path.parent.name != "episodes"]
        rows = sum(pq.read_metadata(path).num_rows for path in files)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) + workers
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak / 1e6), rows


def best(runs: Sequence[tuple[Cost, int]]) -> tuple[Cost, int]:
    """The least of each time, and the most memory."""
    seconds, cpu_seconds, megabytes = zip(*(cost for cost, _ in runs), strict=True)
    return Cost(min(seconds), min(cpu_seconds), max(megabytes)), runs[0][1]


def compare(log: Path, episodes: int, style: str, repeats: int, scale: int) -> None:
    ours, plain = [str(Path(__file__).with_name("build_dataset.py")), "--no-resample"], [__file__, "--plain"]
    write_log(log, episodes, style)
    # In turns, so that a busy spell slows both; the best of each counts.
    pairs = [(run(log, *ours), run(log, *plain)) for _ in range(repeats)]
    (cope, rows), (script, plain_rows) = map(best, zip(*pairs, strict=True))
    if rows != plain_rows:
        sys.exit(f"cope build wrote {rows:,} rows, and the plain script {plain_rows:,}.")
    print(f"{episodes:,} episodes of {STEPS} steps ({log.stat().st_size / 1e6:,.0f} MB) give {rows:,} rows")
    print(f"plain script {script}\ncope build   {cope}")
    speed, cpu = script.seconds / cope.seconds, script.cpu_seconds / cope.cpu_seconds
    print(f"{speed:.2f} times as fast ({cpu:.2f} in CPU time)")
    print(
        "Each turn, in seconds:", ", ".join(f"{b.seconds:.1f} / {a.seconds:.1f}" for (a, _), (b, _) in pairs)
    )
    if scale > 1:
        with (more := log.with_name("more.jsonl")).open("wb") as file:
            for copy in range(scale):  # each with tasks of its own; quicker than making up more
                with log.open("rb") as lines:
                    file.writelines(line.replace(b'"task-', b'"task-%d-' % copy, 1) for line in lines)
        large, rows = run(more, *ours)
        print(f"\n{scale * episodes:,} episodes give {rows:,} rows\ncope build   {large}")
        growth, cpu = large.seconds / cope.seconds, large.cpu_seconds / cope.cpu_seconds
        print(f"{growth:.1f} times as long ({cpu:.1f} in CPU time)")


def long_episode(log: Path, steps: int) -> None:
    """Each row repeats its history, which Parquet stores once and the cache of `datasets` does not."""
    import pyarrow.parquet as pq

    import cope_data

    rng = random.Random(0)
    words = [rng.randbytes(3).hex() for _ in range(20_000)]
    messages = []
    for step in range(steps):
        seen = " ".join(rng.choices(words, k=2800))
        messages += [{"role": "user", "content": seen}, {"role": "assistant", "content": f"look {step}"}]
    log.write_text(json.dumps({"success": True, "messages": messages}), encoding="utf-8")
    shards = list(cope_data.build(log, log.with_name("dataset"), val_fraction=0).path.rglob("*.parquet"))
    on_disk = sum(shard.stat().st_size for shard in shards)
    files = [pq.ParquetFile(shard) for shard in shards if shard.parent.name != "episodes"]
    loaded = sum(file.read_row_group(n).nbytes for file in files for n in range(file.num_row_groups))
    print(f"One episode of {steps:,} steps is {log.stat().st_size / 1e6:,.1f} MB as a log,")
    print(f"{on_disk / 1e6:,.0f} MB as a dataset, and {loaded / 1e6:,.0f} MB once its rows are loaded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=40_000)
    parser.add_argument("--style", choices=["text", "tools"], default="text", help="how the agent acts")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=10, help="also build a log this many times the size")
    parser.add_argument("--long-episode", type=int, metavar="STEPS", help="only size the dataset of one")
    parser.add_argument("--plain", type=Path, metavar="LOG", help="only run the plain script, into --out")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if options.plain:
        plain_build(options.plain, options.out)
        return
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        if options.long_episode:
            long_episode(log, options.long_episode)
        else:
            compare(log, options.episodes, options.style, options.repeats, options.scale)


if __name__ == "__main__":
    main()
