"""What the study measures: of a model, by playing it, and of a training run, from its logs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import cope_envs
from cope_data import Episode, Store
from cope_data.analysis.run_logs import RunLog
from cope_data.forecast import END_MARK

_WANTED = re.compile(r"task is to: (?:look at|\w+) (?:a|some|two|the)? ?\b(?:clean |hot |cool )?(\w+)")


def of_model(env: str, model: Path, store: Path, settings: dict[str, Any]) -> dict[str, Any]:
    cope_envs.evaluate(env, f"hf:{model}", out=store, **settings)
    episodes = list(Store(store))
    turns = [turn for episode in episodes for turn in episode.turns]
    said = [episode.messages[turn.message]["content"] for episode in episodes for turn in episode.turns]
    sightings = [took for episode in episodes for took in _takes_at_first_sight(episode)]
    return {
        **_success(episodes),
        "takes_at_first_sight": fmean(sightings) if sightings else None,
        "invalid": fmean(not turn.valid for turn in turns),
        "leaked": fmean(END_MARK in text or "\n" in text for text in said),  # a forecast's format, in play
    }


def of_run(run: Path) -> dict[str, Any]:
    log, episodes = RunLog.read(run), list(Store(run / "episodes"))
    turns = [turn for episode in episodes if episode.success for turn in episode.turns]
    keys = ("step", "success", "success/change", "success/no_change", "invalid")
    return {
        "late_success": fmean(line["success"] for line in log.metrics[len(log.metrics) // 2 :]),
        "rejected_in_successes": fmean(not turn.valid for turn in turns) if turns else None,
        "tries_on_move": fmean(map(_asks_to_move, episodes)),
        "curves": [{key: line.get(key) for key in keys} for line in log.metrics],
    }


def _success(episodes: Iterable[Episode]) -> dict[str, float]:
    outcomes = defaultdict(list)
    for episode in episodes:
        for name in ("success", episode.kind, *["move"] * _asks_to_move(episode)):
            outcomes[name].append(bool(episode.success))
    return {name: fmean(own) for name, own in outcomes.items()}


def _asks_to_move(episode: Episode) -> bool:
    """The hard third of Helpdesk's `change`. No arm is given this label."""
    return episode.kind == "change" and "Please move" in episode.messages[1]["content"]


def _takes_at_first_sight(episode: Episode) -> list[bool]:
    """In ALFWorld, whether it reaches for the task's object on first seeing one. Empty if it sees none."""
    if not (wanted := _WANTED.search(episode.messages[1]["content"])):
        return []
    shown = re.compile(rf"you see.* {wanted[1]} \d")
    turns = [
        turn for turn in episode.turns[1:] if shown.search(episode.messages[turn.message - 1]["content"])
    ]
    return [turn.action.startswith(f"take {wanted[1]} ") for turn in turns[:1]]
