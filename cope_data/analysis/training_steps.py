"""The audit's view of a log from training: how the mix moved from step to step."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from cope_data._util.results import Column, Subset, Table, count, percent
from cope_data.analysis.statistics import MEAN_RATE, by_task
from cope_data.analysis.subsets import ALL, of_kind
from cope_data.balance.outcomes import TASK, group_mass

_PERIODS = 5
_STEP = pl.col("training_step")


@dataclass(frozen=True)
class KindAtStep:
    """One kind's counts at one step of training."""

    training_step: int
    kind: str
    groups: int
    episodes: int
    successes: int


@dataclass(frozen=True)
class Period:
    """One kind's figures, or those of all, over a run of steps. Shares are of that run."""

    kind: str
    steps: tuple[int, int]
    episodes: int
    success_rate: float
    task_share: float
    success_share: float


def by_step(outcomes: pl.DataFrame) -> list[KindAtStep]:
    """Nothing, unless the log has several steps."""
    if outcomes["training_step"].n_unique() == 1:
        return []
    counts = outcomes.group_by(_STEP, "kind").agg(
        pl.col("group_id").n_unique(), pl.len(), pl.col("success").sum()
    )
    return [KindAtStep(*row) for row in counts.sort(_STEP, "kind").rows()]


def by_period(outcomes: pl.DataFrame) -> list[Period]:
    """A few runs of steps, since a log may have hundreds."""
    if (steps := outcomes["training_step"].n_unique()) == 1:
        return []
    period = (_STEP.rank("dense") - 1) // -(-steps // _PERIODS)
    outcomes = outcomes.with_columns(period=period).with_columns(
        first=_STEP.min().over("period"), last=_STEP.max().over("period")
    )
    tasks = (
        outcomes.group_by("first", "last", "kind", *TASK)
        .agg(groups=group_mass(), tries=pl.len(), wins=pl.col("success").sum())
        .join(by_task(outcomes, "first").select(*TASK, "first", "rate", "mass"), on=(*TASK, "first"))
    )
    kinds = _periods(tasks) if outcomes["kind"].n_unique() > 1 else []
    return kinds + _periods(tasks.with_columns(kind=pl.lit(ALL)))


def period_table(periods: Sequence[Period]) -> Table:
    def behind(kind: str, steps: tuple[int, int], *_: object) -> Subset:
        title, where = of_kind(kind)
        return Subset(f"{title} at training steps {_span(steps)}", where & _STEP.is_between(*steps))

    columns = (
        "kind",
        Column("training steps", _span, "step", ("first", "last")),
        Column("episodes", count),
        Column("success rate", percent),
        Column("share of tasks", percent, "task_share"),
        Column("share of successes", percent, "success_share"),
    )
    return Table("By training step", columns, [tuple(vars(p).values()) for p in periods], "periods", behind)


def _periods(tasks: pl.DataFrame) -> list[Period]:
    sums = tasks.group_by("kind", "first", "last").agg(
        pl.col("tries", "groups", "wins").sum(), rate=MEAN_RATE
    )
    shares = [(pl.col(name) / pl.col(name).sum().over("first")).fill_nan(0) for name in ("groups", "wins")]
    rows = sums.sort("kind", "first").select("kind", "first", "last", "tries", "rate", *shares).rows()
    return [Period(kind, (first, last), *figures) for kind, first, last, *figures in rows]


def _span(steps: tuple[int, int]) -> str:
    return "–".join(map(str, dict.fromkeys(steps)))
