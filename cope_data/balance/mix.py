"""The mix of kinds in weighed outcomes: as tried, among the successes, and after weighting."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import polars as pl

from cope_data._util.errors import first_few, plural
from cope_data._util.results import INTERVAL, Column, Table, count, percent
from cope_data.analysis.statistics import by_task, rate_interval
from cope_data.analysis.subsets import ALL, of_kind
from cope_data.balance.outcomes import group_mass
from cope_data.episode import UNKNOWN_KIND

_CAPPED_NAMED = 5
_WEIGHTS = pl.col("weight").filter("kept")
# Sorted, so that the order of the episodes cannot change a sum by a bit.
_WEIGHT, _SQUARES, _ROW_WEIGHT = (
    terms.sort().sum() for terms in (_WEIGHTS, _WEIGHTS**2, _WEIGHTS * pl.col("rows").filter("kept"))
)
_TOTALS = {
    "groups": pl.col("group_id").n_unique(),
    "episodes": pl.len(),
    "successes": pl.col("success").sum(),
    "kept_successes": pl.col("kept").sum(),
    "rows": pl.col("rows").filter("kept").sum(),
    "effective_sample_size": (_WEIGHT**2 / _SQUARES).fill_nan(0.0),
}
_SHARES = {
    "task_share": "tried",
    "success_share": "successes",
    "base_share": "base",
    "weighted_task_share": "weight",
    "weighted_row_share": "row_weight",
}


@dataclass(frozen=True, kw_only=True)
class KindMix:
    """One kind's figures. Each share is of the total over all kinds."""

    tasks: int
    groups: int
    episodes: int
    successes: int
    success_rate: float
    """The mean over tasks, however often each was tried."""
    interval: tuple[float, float]
    """95%, over tasks."""
    kept_successes: int
    kept_groups: int
    rows: int
    task_share: float
    """Of the groups tried."""
    success_share: float
    """Of the successful episodes: what training on them as they are would see."""
    base_share: float
    """Of the base weights: what the paper's loss would see."""
    target_share: float
    weighted_task_share: float
    weighted_row_share: float
    """Weights balance tasks, not length, so a kind with short episodes has less of the rows."""
    boost: float | None
    capped: bool
    """The boost is at its limit, and short of what the target needs."""
    effective_sample_size: float
    starved: bool
    """No success of this kind is kept, so no weight can bring it back."""


@dataclass(frozen=True, kw_only=True)
class Mix:
    """The figures of a whole log, or of one split."""

    tasks: int
    groups: int
    episodes: int
    successes: int
    success_rate: float
    interval: tuple[float, float]
    kept_successes: int
    rows: int
    effective_sample_size: float
    """(Σw)² / Σw² over episodes: how many equally weighted successes the weighted ones are worth."""
    starved: list[str]
    kinds: dict[str, KindMix]

    @property
    def named_kinds(self) -> dict[str, KindMix]:
        """Without the episodes that have no kind, which are neither balanced nor evidence of skew."""
        return {name: kind for name, kind in self.kinds.items() if name != UNKNOWN_KIND}

    def outcome_table(self, title: str = "Outcomes") -> Table:
        counts = (Column(name, count) for name in ("tasks", "episodes", "successes"))
        parts: list[tuple[str, KindMix | Mix]] = list(self.kinds.items()) if self.named_kinds else []
        parts += [(ALL, self)] if len(parts) != 1 else []
        return Table(
            title,
            ("kind", *counts, Column("success rate", percent), INTERVAL),
            [(name, m.tasks, m.episodes, m.successes, m.success_rate, m.interval) for name, m in parts],
            "outcomes",
            of_kind,
            "A success rate is a mean over tasks, so a task that was tried more often counts no more.",
        )

    def share_table(self, title: str = "Each kind's share", name: str = "shares") -> Table:
        columns = (
            "kind",
            Column("share of tasks", percent, "task_share"),
            Column("share of successes", percent, "success_share"),
            Column("share after balancing", percent, "weighted_task_share"),
            Column("share of training rows", percent, "weighted_row_share"),
            Column("weight multiplier", "×{:.3g}".format, "boost", missing="starved"),
        )
        rows = [
            (kind, m.task_share, m.success_share, m.weighted_task_share, m.weighted_row_share, m.boost)
            for kind, m in self.kinds.items()
        ]
        note = (
            "Balancing evens out tasks, not length: each step is a training row, so a kind with short "
            "episodes has less of the rows. The effective sample size is how many equally weighted successes "
            "the weighted ones are worth."
        )
        return Table(title, columns, rows, name, of_kind, note)

    def shortfalls(self, where: str = "") -> list[str]:
        """Warnings of the kinds that the weights cannot bring to their target."""
        capped = [
            f"{name!r} has too few successes{where}: at the highest boost it has "
            f"{percent(kind.weighted_task_share)} of the weight, not {percent(kind.target_share)}."
            for name, kind in self.kinds.items()
            if kind.capped
        ]
        if len(capped) > _CAPPED_NAMED:
            capped[_CAPPED_NAMED:] = [
                f"The same holds for {plural(len(capped) - _CAPPED_NAMED, 'more kind')}."
            ]
        if not self.starved:
            return capped
        kinds = [self.kinds[name] for name in self.starved]
        share = percent(sum(kind.task_share for kind in kinds))
        lacking = "no success that gives a row" if any(kind.successes for kind in kinds) else "no success"
        episodes = plural(sum(kind.episodes for kind in kinds), "episode")
        verb = "is" if len(kinds) == 1 else "are"
        names = first_few(map(repr, self.starved))
        return [f"{names} {verb} starved{where}: {share} of the tasks, but {lacking} in {episodes}.", *capped]


def measure(weighed: pl.DataFrame) -> Mix:
    """The mix of outcomes that `weigh` has weighed."""
    by_kind = (
        weighed.group_by("kind")
        .agg(
            pl.col("boost", "capped").first(),
            **_TOTALS,
            kept_groups=pl.col("group_id").filter("kept").n_unique(),
            target_share=pl.col("target").first(),
            tried=group_mass(),
            base=group_mass("kept"),
            weight=_WEIGHT,
            row_weight=_ROW_WEIGHT,
        )
        .sort("kind")
        .with_columns(
            **{name: (pl.col(size) / pl.col(size).sum()).fill_nan(0.0) for name, size in _SHARES.items()},
            # Episodes without a kind have no target.
            starved=(pl.col("kept_groups") == 0) & (pl.col("target_share") > 0),
        )
        .drop("tried", "base", "weight", "row_weight")
    )
    kinds = {own.pop("kind"): own for own in by_kind.to_dicts()}
    tasks = by_task(weighed, "kind")
    rates = tasks.group_by("kind").agg("rate", "mass").rows_by_key("kind", unique=True)
    return Mix(
        **weighed.select(**_TOTALS).row(0, named=True),
        **_of_rates(tasks["rate"].to_list(), tasks["mass"].to_list()),
        starved=by_kind.filter("starved")["kind"].to_list(),
        kinds={name: KindMix(**own, **_of_rates(*rates[name])) for name, own in kinds.items()},
    )


def _of_rates(rates: list[float], masses: list[float]) -> dict[str, Any]:
    return {
        "tasks": len(rates),
        "success_rate": fmean(rates, masses),
        "interval": rate_interval(rates, masses),
    }
