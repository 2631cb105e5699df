"""Success rates, intervals and tests. The task is the unit, since tries of one task are not independent."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev

import polars as pl

from cope_data.balance.outcomes import IMPORTANCE, TASK, group_mass

Interval = tuple[float, float]

MEAN_RATE = (pl.col("rate") * pl.col("mass")).sort().sum() / pl.col("mass").sort().sum()
"""Over the rows of `by_task`."""


def rated(outcomes: pl.DataFrame, *labels: str) -> pl.DataFrame:
    """The tries that count in rates: those that were to be played whatever the others gave.

    A task's wins over all its tries would be too high where trying stops at a success.
    """
    if "extra_try" not in outcomes or not outcomes["extra_try"].any():
        return outcomes
    extra = pl.col("extra_try")
    return outcomes.filter(~extra | extra.all().over(*TASK, *labels))


def by_task(outcomes: pl.DataFrame, *labels: str) -> pl.DataFrame:
    """Each task's rated `tries`, their `wins`, its success `rate`, its `mass` in a mean, and its labels.

    Tasks count alike, unless a draw favoured some. Those would be too many, so importance weights then apply.
    """
    tries, importance = rated(outcomes, *labels).with_columns(IMPORTANCE), pl.col("importance")
    wins = pl.col("success").sum()
    rate, mass = wins / pl.len(), pl.lit(1.0)
    if (tries["importance"] != 1).any():
        rate, mass = (importance * pl.col("success")).sort().sum() / importance.sort().sum(), group_mass()
    return tries.group_by(*TASK, *labels).agg(tries=pl.len(), wins=wins, rate=rate, mass=mass).sort(TASK)


def success_rate(outcomes: pl.DataFrame) -> tuple[float, Interval]:
    """The mean over tasks of each task's success rate, and its 95% interval."""
    rates, masses = by_task(outcomes)["rate", "mass"].to_dict(as_series=False).values()
    return fmean(rates, masses), rate_interval(rates, masses)


def task_mean(outcomes: pl.DataFrame, column: str) -> float:
    """The mean over tasks of each task's mean. Nulls count as 0."""
    means = rated(outcomes).group_by(TASK).agg(pl.col(column).fill_null(0).sort().mean())
    return fmean(means[column].to_list())


def pass_k(outcomes: pl.DataFrame, k: int) -> float | None:
    """The chance that k attempts at a task all succeed, over the tasks tried that often."""
    tasks = by_task(outcomes).filter(pl.col("tries") >= k)
    chances = [
        math.comb(wins, k) / math.comb(tries, k) for tries, wins in tasks.select("tries", "wins").rows()
    ]
    return sum(chances) / len(chances) if chances else None


def rate_interval(rates: Sequence[float], masses: Sequence[float] | None = None) -> Interval:
    """A 95% score interval for the mean of the tasks' rates. With one try a task, it is Wilson's, corrected.

    A few tasks that agree say little about the tasks not drawn. So each bound is tested with the variance
    that the rates would have if tasks that always fail (or always succeed) moved their mean to that bound.
    """
    mean = fmean(rates, masses)
    variance = fmean([(rate - mean) ** 2 for rate in rates], masses)
    tasks = math.fsum(masses) ** 2 / math.fsum(mass**2 for mass in masses) if masses else len(rates)  # Kish
    return mean - _reach(mean, variance, tasks), mean + _reach(1 - mean, variance, tasks)


def _reach(room: float, variance: float, tasks: float) -> float:
    """How far the bound lies from the mean, towards an end of the scale that is `room` away.

    It is the larger root d of (d − correction)² = z² (1 − d / room)(variance + d room) / tasks.
    """
    if room <= 0:
        return 0.0
    correction = variance / room / tasks / 2  # for continuity: half a success, where successes are rare
    pull = _critical(tasks) ** 2 / tasks
    half = correction + pull * (room - variance / room) / 2
    return min(
        room, (half + math.sqrt(half**2 + (1 + pull) * (pull * variance - correction**2))) / (1 + pull)
    )


def paired_interval(differences: Sequence[float]) -> Interval:
    """A 95% interval for the mean of paired differences in success rate, one for each task.

    Two made-up tasks, at +1 and −1, keep it honest where tasks are few or all agree. With one attempt
    a task, this is Bonett and Price's interval.
    """
    padded = [*differences, 1.0, -1.0]
    centre, reach = fmean(padded), _critical(len(differences)) * pstdev(padded) / math.sqrt(len(padded))
    return max(-1.0, centre - reach), min(1.0, centre + reach)


def unpaired_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Newcombe's 95% interval for the second mean less the first, from each one's own interval."""
    before, (before_low, before_high) = fmean(first), rate_interval(first)
    after, (after_low, after_high) = fmean(second), rate_interval(second)
    return (
        after - before - math.hypot(after - after_low, before_high - before),
        after - before + math.hypot(after_high - after, before - before_low),
    )


def _critical(tasks: float) -> float:
    """The normal 1.96, raised for few tasks. Student's t would overdo it: these intervals are cautious."""
    return math.sqrt(1.959964**2 + 4 / max(tasks - 1, 0.1))
