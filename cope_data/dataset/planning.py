"""What `build` or `export` will write, decided from the table of outcomes: splits, weights and draws."""

import hashlib
from dataclasses import dataclass

import polars as pl

from cope_data._util.errors import InputError, plural
from cope_data._util.results import Table
from cope_data.balance import outcomes
from cope_data.balance.found_kinds import SearchableSource
from cope_data.balance.mix import Mix, measure
from cope_data.balance.resampling import Draw, resample, why_not_draw
from cope_data.balance.splits import TRAIN, assign_splits
from cope_data.balance.weights import check_shares, parse_balance, weigh
from cope_data.dataset.columns import LABELS
from cope_data.dataset.manifest import SplitSize
from cope_data.forecast import Targets
from cope_data.logs.sources import Source
from cope_data.redaction import Redactor
from cope_data.settings import OutputSettings


@dataclass(frozen=True, kw_only=True)
class OutputPlan:
    kept: pl.DataFrame
    """The outcomes to write, each with its `split`, `weight` and number of `copies`.

    Their labels are cleaned of secrets, and `read_id` is the id as it was read.
    """
    mixes: dict[str, Mix]
    sizes: dict[str, SplitSize]
    draw: Draw | None
    not_drawn: str | None
    """Why there was nothing to balance, where resampling was asked for."""
    warnings: list[str]
    cautions: list[str]
    """Warnings that whoever trains on the output needs too."""

    def digest(self) -> str:
        decided = self.kept.select(*LABELS, "split", "weight", "copies").write_csv()
        return hashlib.sha256(f"{decided}{self.sizes}".encode()).hexdigest()


def make_plan(
    everything: pl.DataFrame,
    source: SearchableSource,
    config: OutputSettings,
    targets: Targets,
    redactor: Redactor,
) -> OutputPlan:
    balance = parse_balance(config.balance)
    table, warnings = outcomes.counted(everything, source)
    table, unsplit = assign_splits(table, config.val_fraction, config.seed)
    warnings += unsplit
    if source.uses_found_kinds:
        # After the split, so that validation's outcomes decide nothing about train.
        search = source.search(table, learn_from=pl.col("split") == TRAIN)
        table = search.outcomes.with_columns(kind="found_kind")
        warnings += filter(None, [search.why_none])
    check_shares(balance, table["kind"].unique().to_list())
    weighed = {
        split: weigh(
            part, balance=balance, max_boost=config.max_boost, mixed_groups_only=config.mixed_groups_only
        )
        for (split,), part in sorted(table.partition_by("split", as_dict=True).items())
    }
    kept = pl.concat(weighed.values()).filter("kept")
    if TRAIN not in kept["split"]:
        raise InputError(
            f"There is nothing to train on in {source}: {_why_nothing(table, kept, targets, source)}"
        )
    if dropped := int(table["success"].sum()) - kept.height:
        warnings.append(
            f"Left out {plural(dropped, 'success')} with no whole history, or no action that filters keep."
        )

    mixes, sizes, parts, draw, not_drawn = {}, {}, [], None, None
    for split, part in weighed.items():
        mix = measure(part)
        if not mix.rows:
            warnings.append(
                f"There is no {split} split: none of its {plural(mix.tasks, 'task')} gives a row."
            )
            continue
        chosen = part.filter("kept").with_columns(copies=pl.lit(1, pl.Int64))
        is_resampled = config.resample and split == TRAIN
        if is_resampled and not (not_drawn := why_not_draw(chosen, balance)):
            chosen = resample(chosen, config.seed)
            draw = Draw.of(chosen)
        mixes[split] = mix
        sizes[split] = SplitSize(
            mix.groups, chosen.height, int(chosen["copies"].dot(chosen["rows"]) or 0), is_resampled
        )
        parts.append(chosen)

    kept = pl.concat(parts)
    shortfalls = [warning for split, mix in mixes.items() for warning in mix.shortfalls(f" in {split}")]
    labels = [redactor.column(kept[name], f"the {name} of an episode") for name in LABELS]
    return OutputPlan(
        kept=kept.with_columns(*labels, read_id=kept["episode_id"]),
        mixes=mixes,
        sizes=sizes,
        draw=draw,
        not_drawn=not_drawn,
        warnings=warnings,
        cautions=source.caveats() + shortfalls,
    )


def in_order_read(kept: pl.DataFrame, ids: list[str]) -> pl.DataFrame:
    """A row for each id of the first pass. Its `split` is null if it is not to be written."""
    return pl.DataFrame({"read_id": ids}).join(kept, on="read_id", how="left", maintain_order="left")


def mix_tables(mixes: dict[str, Mix], draw: Draw | None) -> list[Table]:
    """Each split as it was weighed, and what resampling made of train."""
    weighed = [
        mix.share_table(
            f"{split}{', before resampling' if draw and split == TRAIN else ''}: "
            f"{plural(mix.rows, 'row')} from {plural(mix.kept_successes, 'success')}, "
            f"effective sample size {mix.effective_sample_size:,.1f}",
            split,
        )
        for split, mix in mixes.items()
    ]
    return [weighed[0], draw.table(), *weighed[1:]] if draw else weighed


def _why_nothing(table: pl.DataFrame, kept: pl.DataFrame, targets: Targets, source: Source) -> str:
    successes = table.filter("success")
    if successes.is_empty():
        return f"no success among its {plural(table.height, 'episode')}."
    if not kept.is_empty():
        return "every success fell in the validation split. Lower --val-fraction, or change --seed."
    if not successes["steps"].sum():
        return f"no successful episode has `messages` with an agent's turn.{source.advice('messages')}"
    if successes["rows"].sum():
        return "--mixed-groups-only left no success, since no group holds a failure beside one."
    if targets.require_tool_call:
        return "--require-tool-call left no row, since no target holds a tool call."
    return (
        "its successes have no whole history, or only actions that are empty or rejected. "
        "--no-skip-rejected keeps rejected ones."
    )
