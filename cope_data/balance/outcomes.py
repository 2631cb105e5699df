"""The table of outcomes: one small row an episode. Audits, splits and weights need nothing else."""

from collections.abc import Callable, Iterable
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

import polars as pl

from cope_data._util.errors import InputError, plural
from cope_data._util.hashing import digest
from cope_data.actions import action_names
from cope_data.encoded import decoded
from cope_data.episode import UNKNOWN_KIND, Episode
from cope_data.forecast import Row, Targets

if TYPE_CHECKING:
    from cope_data.logs.sources import Source

TASK = ("env", "task_id")

_RUN = pl.col("episode_id").str.extract("^([^/]*)/").fill_null(pl.col("episode_id"))
_FIRST_EXTRA = pl.when("extra_try", pl.col("repeat") > 0).then("repeat").min().over(_RUN)
EXTRA_TRIES = pl.col("extra_try") | (pl.col("repeat") >= _FIRST_EXTRA).fill_null(False)
"""A run that was extended, or merged with another copy of itself, may mark a repeat for some tasks only.

Those would be the tasks that failed, so the repeat is then extra for all. A log that numbers none has only 0.
"""

IMPORTANCE = pl.coalesce(pl.col("^importance$"), 1.0).alias("importance")
"""A table without the column is of a uniform draw."""

_SCHEMA = pl.Schema(
    {
        "episode_id": pl.String(),
        "group_id": pl.String(),
        "env": pl.String(),
        "task_id": pl.String(),
        "content": pl.String(),  # a digest, for episodes without a task
        "kind": pl.String(),
        "training_step": pl.Int64(),
        "repeat": pl.Int64(),
        "extra_try": pl.Boolean(),
        "importance": pl.Float64(),
        "status": pl.String(),
        "success": pl.Boolean(),
        "score": pl.Float64(),
        "steps": pl.Int64(),
        "rows": pl.Int64(),  # the forecasts that it gives: none for a failure
    }
)
_ACTIONS_SCHEMA = pl.Schema(
    {
        "action_names": pl.String(),  # joined, since polars takes ten times as long over Python's lists
        "repeated": pl.Int64(),  # actions that are the same as the one before
        "invalid": pl.Int64(),
        "policy": pl.String(),
        "rejections_known": pl.Boolean(),
    }
)
_EPISODES_A_CHUNK = 10_000
_SEPARATOR = "\0"


def tabulate(
    episodes: Iterable[Episode],
    targets: Targets,
    *,
    count_actions: bool = True,
    keep: Callable[[Episode, list[Row]], None] | None = None,
) -> pl.DataFrame:
    """One row for each episode, in the order given. `keep` is handed each success that gives a forecast."""

    def outcome(episode: Episode) -> tuple[Any, ...]:
        rows = list(targets.rows(episode)) if episode.success and episode.status != "error" else []
        if rows and keep:
            keep(episode, rows)
        return _outcome(episode, rows) + (_actions(episode) if count_actions else ())

    schema = _SCHEMA | _ACTIONS_SCHEMA if count_actions else _SCHEMA
    outcomes = map(outcome, episodes)
    chunks = [pl.DataFrame(schema=schema)]
    while chunk := list(islice(outcomes, _EPISODES_A_CHUNK)):
        chunks.append(pl.DataFrame(list(zip(*chunk, strict=True)), schema=schema, orient="col"))
    # An episode without a task is one itself, named by its content so that its place cannot matter.
    own_task = pl.format("{}-{}", "content", pl.struct("status", "success").rank("ordinal").over("content"))
    table = pl.concat(chunks).with_columns(
        EXTRA_TRIES,
        has_task_id=pl.col("task_id").is_not_null(),
        task_id=pl.coalesce("task_id", own_task),
        content=pl.when(pl.col("steps") > 0).then("content"),  # bare outcomes are not copies of each other
    )
    if count_actions:
        names = pl.col("action_names").str.split(_SEPARATOR)
        table = table.with_columns(names.list.filter(pl.element() != ""))
    # An episode that gives no kind has that of its task's other episodes.
    given = pl.when(pl.col("kind") != UNKNOWN_KIND).then("kind")
    return table.with_columns(kind=pl.coalesce(given, given.min().over(TASK), "kind"))


def group_mass(among: str | None = None) -> pl.Expr:
    """The groups, each by its importance weight. With `among`, those that have such an episode."""
    importance, group = (
        each.filter(among) if among else each for each in (pl.col("importance"), pl.col("group_id"))
    )
    return importance.filter(group.is_first_distinct()).sort().sum()  # sorted, so that order changes no bit


def counted(outcomes: pl.DataFrame, source: "Source") -> tuple[pl.DataFrame, list[str]]:
    """The episodes that count in rates and weights, and warnings about the others."""
    sound = outcomes.filter(pl.col("status") != "error")
    known = sound.filter(pl.col("success").is_not_null())
    if sound.is_empty():
        raise InputError(f"Every episode in {source} ended in an error, so none has an outcome.")
    if known.is_empty():
        raise InputError(
            f"No episode in {source} has an outcome."
            + (source.advice("success") or " Give each a `success` or `reward` field.")
            + " If another file holds the outcomes, pass --outcomes FILE."
        )
    _refuse_tasks_of_two_kinds(known, source)
    if not (loose := known.filter("extra_try", ~pl.col("has_task_id"))).is_empty():
        raise InputError(
            f"In {source}, episode {loose['episode_id'][0]!r} is an `extra_try` of no task, so it would "
            "count as a task of its own. Give each episode a `task_id`, or name that field with --task-field."
        )
    left_out = {
        "that ended in an error": outcomes.height - sound.height,
        "with no outcome": sound.height - known.height,
    }
    return known, [f"Left out {plural(n, 'episode')} {why}." for why, n in left_out.items() if n]


def _refuse_tasks_of_two_kinds(outcomes: pl.DataFrame, source: object) -> None:
    kinds = outcomes.group_by(TASK).agg(pl.col("kind").unique().sort())
    torn = kinds.filter(pl.col("kind").list.len() > 1).sort(TASK)
    if not torn.is_empty():
        _, task, names = torn.row(0)
        raise InputError(
            f"In {source}, task {task!r} has the kinds {' and '.join(map(repr, names))}. "
            "A task has one kind; if these are different tasks, give them different ids or `env`s."
        )


def _outcome(episode: Episode, rows: list[Row]) -> tuple[Any, ...]:
    return (
        episode.id,
        episode.group_id,
        episode.env,
        episode.task_id,
        digest(episode.env, episode.kind, decoded(episode).messages) if episode.task_id is None else None,
        episode.kind,
        episode.training_step,
        episode.repeat,
        episode.extra_try,
        episode.importance,
        episode.status,
        episode.success,
        episode.score,
        len(episode.turns),
        len(rows),
    )


def _actions(episode: Episode) -> tuple[Any, ...]:
    turns = episode.turns
    return (
        _SEPARATOR.join(sorted({name for turn in turns for name in action_names(turn)})),
        sum([before.action == turn.action for before, turn in pairwise(turns)]),
        sum([not turn.valid for turn in turns]),
        episode.policy,
        episode.rejections_known,
    )
