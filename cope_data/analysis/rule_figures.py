"""The audit's view of the kinds that were found."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from cope_data._util.results import Column, Subset, Table, count, percent
from cope_data.analysis.statistics import MEAN_RATE, by_task
from cope_data.balance.found_kinds import KindSearch
from cope_data.balance.outcomes import group_mass
from cope_data.balance.rules import Condition
from cope_data.episode import UNKNOWN_KIND


@dataclass(frozen=True)
class FoundKind:
    """The tasks that meet one rule. Each share is of the whole log."""

    kind: str
    """Its name under `--kind-from auto`."""
    within: str | None
    """The given kind that it is part of."""
    rule: str
    conditions: tuple[Condition, ...]
    tasks: int
    success_rate: float
    task_share: float
    success_share: float


def of_search(search: KindSearch) -> list[FoundKind]:
    """Within each given kind, the hardest first."""
    if not search.rules:
        return []
    rates = by_task(search.outcomes, "found_kind").group_by("found_kind").agg(pl.len(), MEAN_RATE)
    sizes = search.outcomes.group_by("found_kind").agg(group_mass(), pl.col("success").sum())
    shares = sizes.with_columns(pl.col(name) / pl.col(name).sum() for name in ("importance", "success"))
    figures = rates.join(shares, on="found_kind").rows_by_key("found_kind", unique=True)
    found = [
        FoundKind(
            rule.kind,
            None if rule.within == UNKNOWN_KIND else rule.within,
            str(rule),
            rule.conditions,
            *figures[rule.kind],
        )
        for rule in search.rules
        if rule.kind in figures
    ]
    return sorted(found, key=lambda kind: (kind.within or "", kind.success_rate))


def table(found: Sequence[FoundKind]) -> Table:
    def behind(kind: str, *_: object) -> Subset:
        return Subset(f"Episodes of the found kind “{kind}”", pl.col("found_kind") == kind)

    columns = (
        "kind",
        Column("tasks", count),
        Column("success rate", percent),
        Column("share of tasks", percent, "task_share"),
        Column("share of successes", percent, "success_share"),
    )
    rows = [(k.kind, k.tasks, k.success_rate, k.task_share, k.success_share) for k in found]
    note = (
        "Rules on the words before the agent's first step, which predict success on held-out tasks. "
        "Mentions that nearly every task has, as in a shared preamble, do not count."
    )
    return Table("Kinds found in what the agent was given", columns, rows, "found_kinds", behind, note)
