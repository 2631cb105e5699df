"""`cope audit`: what keeping only the successes does to a log."""

from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from cope_data._util.arguments import takes
from cope_data._util.errors import plural
from cope_data._util.progress import log, track
from cope_data._util.results import Result, Table
from cope_data.analysis import breakdowns, chance, pages, rule_figures, training_steps, verdict
from cope_data.analysis.samples import ByOutcome
from cope_data.analysis.settings import AuditSettings
from cope_data.analysis.training_steps import KindAtStep, Period
from cope_data.balance import outcomes
from cope_data.balance.found_kinds import SearchableSource
from cope_data.balance.mix import Mix, measure
from cope_data.balance.rule_search import FALSE_FINDS
from cope_data.balance.weights import check_shares, parse_balance, weigh
from cope_data.logs.sources import ReadArguments


@dataclass(frozen=True, repr=False)
class Audit(Result):
    """The mix of kinds before and after keeping successes."""

    sources: list[str]
    mix: Mix
    skewed: bool
    """Keeping only successes moves the mix of kinds, by more than chance and enough to matter."""
    skew_p_value: float | None
    """How often kinds dealt to the tasks at random would differ as much. None without two kinds."""
    found_kinds: list[rule_figures.FoundKind]
    """Rules on what the agent was given that predict success. With `kind_from="auto"`, they are in `mix`."""
    difficulty: list[breakdowns.Band]
    length: list[breakdowns.Band]
    training_steps: list[KindAtStep]
    training_periods: list[Period]
    missteps: dict[str, breakdowns.Missteps]
    rejections_unknown: int
    """Successes whose log does not say which actions were rejected."""
    actions: list[breakdowns.ActionSkew]
    """Those most over-represented in successes."""
    verdict: str
    warnings: list[str]
    files: dict[str, list[str]]
    """All that are `not_logs`, or hold `duplicates` or histories that are `not_whole`."""

    def summary(self) -> str:
        return self.verdict

    def tables(self) -> list[Table]:
        mix = self.mix
        by_kind = [mix.outcome_table()]
        found = rule_figures.table(self.found_kinds)
        actions = [breakdowns.action_table(self.actions, mix.successes, mix.episodes - mix.successes)]
        if mix.named_kinds:
            worth = f"effective sample size {mix.effective_sample_size:,.1f} of {mix.kept_successes:,}"
            by_kind.append(mix.share_table(f"Each kind's share ({worth})"))
        tables = [
            *([*by_kind, found, *actions] if mix.named_kinds else [*actions, *by_kind, found]),
            breakdowns.length_table(self.length),
            # With one try a task, it would only say that unsolved tasks have no successes.
            breakdowns.difficulty_table(self.difficulty if mix.tasks < mix.episodes else []),
            training_steps.period_table(self.training_periods),
            breakdowns.misstep_table(self.missteps, self.rejections_unknown),
        ]
        return [table for table in tables if table.values]

    def to_dict(self) -> dict[str, Any]:
        """What `cope audit --json` prints."""
        figures = asdict(self)
        return dict(figures.pop("mix"), **figures)

    def _repr_html_(self) -> str:
        return pages.fragment("audit", self)


@dataclass(frozen=True)
class AuditArguments(AuditSettings, ReadArguments):
    """The sources, then the settings."""


@takes(AuditArguments)
def audit(args: AuditArguments) -> Audit:
    """Measure what keeping only successes does to logs or stores, weighed as `build` would, but unsplit."""
    pages.check(args, "audit")
    source = SearchableSource(args.sources, args, for_audit=True)
    balance = parse_balance(args.balance)
    with source.scan() as episodes:
        table = outcomes.tabulate(track(episodes, "Reading episodes"), args.targets)
    table, left_out = outcomes.counted(table, source)
    search = source.search(table)
    table = search.outcomes.with_columns(kind="found_kind" if source.uses_found_kinds else "kind")
    check_shares(balance, table["kind"].unique().to_list())
    # Outcomes without messages still show the skew, if each success is taken for one row.
    unwritten = pl.col("success") & (pl.col("steps") == 0)
    stepless = table.filter(unwritten).height
    table = table.with_columns(
        rows=pl.when(unwritten).then(1).otherwise("rows"),
        # A log that marks only the rejected actions says nothing in its clean episodes.
        rejections_known=(pl.col("rejections_known") & (pl.col("steps") > 0)).any().over("env", "policy"),
    )
    weighed = weigh(
        table, balance=balance, max_boost=args.max_boost, mixed_groups_only=args.mixed_groups_only
    )
    mix = measure(weighed)

    warnings = source.warnings() + source.caveats() + left_out + mix.shortfalls()
    if stepless:
        advice = source.advice("messages")
        warnings.append(f"Counted {plural(stepless, 'success')} with no agent turn as one row each.{advice}")
    p_value, actions = chance.skew_p_value(weighed), breakdowns.over_represented(weighed)
    found = rule_figures.of_search(search)
    if found and source.uses_found_kinds:
        p_value = max(p_value or 0, FALSE_FINDS)  # these kinds were chosen for differing
    result = Audit(
        sources=source.names,
        mix=mix,
        skewed=p_value is not None and p_value <= chance.SIGNIFICANCE and verdict.most_moved(mix) is not None,
        skew_p_value=p_value,
        found_kinds=found,
        difficulty=breakdowns.by_difficulty(weighed),
        length=breakdowns.by_length(weighed),
        training_steps=training_steps.by_step(weighed),
        training_periods=training_steps.by_period(weighed),
        missteps=breakdowns.missteps(weighed),
        rejections_unknown=weighed.filter("success", ~unwritten, ~pl.col("rejections_known")).height,
        actions=actions,
        verdict=verdict.conclude(mix, args, p_value, weighed, actions, found, search.why_none),
        warnings=warnings,
        files=source.files(),
    )
    for warning in warnings:
        log.warning(warning)
    pages.save(args, "audit", result, ByOutcome(weighed, source))
    return result
