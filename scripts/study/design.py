"""The study's design: its arms, budgets, tuning and seeds. `run.py` plays it, and `draw.py` reports it.

Within a setting all arms have the same start for each seed, and as many episodes.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scripts.study import starts

Keys = dict[str, Any]

_OURS: Keys = {
    "method": "self-train",
    "group": 1,
    "sampling": "adaptive",
    "balance": "tasks",
    "skip_rejected": True,
    "auxiliary": "forecast",
    "layout": "list",
    "reduction": "paper",
}
_USUAL = _OURS | {"sampling": "uniform", "balance": "none", "skip_rejected": False, "auxiliary": "none"}
_COPE = _OURS | {"method": "grpo", "group": 4, "sampling": "uniform", "balance": "none"}
ARMS: dict[str, Keys] = {
    "self-train": _OURS,
    "uniform": _OURS | {"sampling": "uniform"},
    "no-weights": _OURS | {"balance": "none"},
    "keep-rejected": _OURS | {"skip_rejected": False},
    "no-forecast": _OURS | {"auxiliary": "none"},
    "tokens": _OURS | {"reduction": "tokens"},
    "usual": _USUAL,
    "usual-tokens": _USUAL | {"reduction": "tokens"},
    "grpo": _COPE | {"auxiliary": "none"},
    "cope": _COPE,
    "cope-tokens": _COPE | {"reduction": "tokens"},
    "cope-adaptive": _COPE | {"sampling": "adaptive"},
    "cope-rejected": _COPE | {"skip_rejected": False},
    "cope-rejected-turns": _COPE | {"skip_rejected": False, "layout": "turns"},
}
START = "start"
"""In place of an arm: the model that they start from."""

TUNED = {
    "no-forecast": "lr",
    "usual": "lr",
    "grpo": "lr",
    "self-train": "auxiliary_coef",
    "cope": "auxiliary_coef",
    "cope-tokens": "auxiliary_coef",
}
"""Each main arm tries the three values of one key, on the tuning seeds and the validation tasks."""
BASED_ON = {
    "self-train": "no-forecast",
    **dict.fromkeys(("uniform", "no-weights", "keep-rejected", "tokens"), "self-train"),
    "usual-tokens": "usual",
    **dict.fromkeys(("cope", "cope-tokens"), "grpo"),
    **dict.fromkeys(("cope-adaptive", "cope-rejected", "cope-rejected-turns"), "cope"),
}
"""An arm takes its other values from this one, so that the two differ in one thing."""


def choose(successes: dict[float, float]) -> float:
    """The value that did best, if it beat the first by over 2 points, which is about a standard error."""
    first, best = next(iter(successes)), max(successes, key=successes.__getitem__)
    return best if successes[best] - successes[first] > 0.02 else first


class Setting(NamedTuple):
    recipe: str
    start: Callable[[Path, str, int], Path]
    keys: Keys
    episodes: int
    """In each step."""
    grid: Mapping[str, tuple[float, ...]]
    tuning_seeds: tuple[int, ...]
    """With none, each arm takes the grid's first values."""
    seeds: tuple[int, ...]
    play: Keys
    """How a trained model is played, once."""
    splits: tuple[str, str] = ("validation", "test")
    """For tuning, and for the final runs."""
    start_seed: int | None = None
    """Of a starting model that all seeds share."""


_PLAY = {"temperature": 1, "max_new_tokens": 16, "concurrency": 250}
_COEFS = (0.1, 0.01, 0.001)
_GRID = {"lr": (5e-4, 1e-3, 2.5e-4), "auxiliary_coef": _COEFS}
_SEEDS = (*range(20, 25), *range(40, 45))  # five, and five more to see whether their results repeat
SETTINGS = {
    "half-taught": Setting(
        "helpdesk", partial(starts.helpdesk, 200), {"steps": 30}, 128, _GRID, (300,), _SEEDS, _PLAY
    ),
    # Added once the above had missed its target: the length of the `helpdesk` recipe, and nothing tuned anew.
    "half-taught-60": Setting(
        "helpdesk", partial(starts.helpdesk, 200), {"steps": 60}, 128, _GRID, (), tuple(range(50, 60)), _PLAY
    ),
    "weak": Setting(
        "helpdesk", partial(starts.helpdesk, 130), {"steps": 30}, 64, _GRID, (300, 301), _SEEDS, _PLAY
    ),
    "alfworld": Setting(
        "alfworld-tiny",
        starts.alfworld,
        {"steps": 12, "task_pool": 600, "env_settings.max_steps": 30},
        episodes=32,
        grid={"lr": (2e-4, 6e-4, 7e-5), "auxiliary_coef": _COEFS},
        tuning_seeds=(300,),
        seeds=(30, 31, 32),
        play=_PLAY | {"temperature": 0, "max_new_tokens": 12},
        splits=("valid_seen", "valid_unseen"),
        start_seed=0,
    ),
    "smollm2": Setting(
        "helpdesk",
        starts.smollm2,
        {"steps": 8},
        episodes=16,
        grid={"lr": (2e-5,)},
        tuning_seeds=(),
        seeds=(30, 31, 32),
        play=_PLAY | {"tasks": 120},
        start_seed=20,
    ),
}

_REMEDIES = ("no-forecast", "keep-rejected", "no-weights", "uniform", "tokens")
_LAYOUTS = ("cope-rejected", "cope-rejected-turns")
PLAYED = {
    "half-taught": ("self-train", "no-forecast", "uniform", "grpo", "cope", "cope-tokens", "cope-adaptive"),
    "half-taught-60": ("self-train", "uniform", "grpo"),
    "weak": ("self-train", "usual", *_REMEDIES, "usual-tokens", "grpo", "cope", *_LAYOUTS),
    "alfworld": ("grpo", "cope", "self-train", "usual", *_REMEDIES, "cope-tokens"),
    "smollm2": ("no-forecast", "usual"),
}
DIAGNOSES = {"alfworld": [("cope-rejected", {"lr": 2e-4, "auxiliary_coef": coef}) for coef in _COEFS[:2]]}
"""More runs on the tuning seeds. They choose nothing."""

COMPARISONS = (
    *(("self-train", arm) for arm in ("usual", "grpo", "cope", *_REMEDIES)),
    ("no-forecast", "usual"),
    ("usual", "grpo"),
    ("usual", "usual-tokens"),
    ("cope", "grpo"),
    ("cope", "cope-tokens"),
    ("cope-adaptive", "cope"),
    ("cope-rejected-turns", "cope-rejected"),
)
"""Paired by seed. The one that was fixed as a target is self-train − uniform from the half-taught start:
5 points more on `change`, and at most 1 less on `no_change`."""
