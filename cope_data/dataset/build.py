"""`cope build`: one pass to split and weigh the outcomes, and a second to write the messages."""

from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import polars as pl

from cope_data._util.arguments import takes
from cope_data._util.errors import InputError, first_few, plural
from cope_data._util.files import as_path, atomic_folder, locked, refuse_foreign
from cope_data._util.hashing import digest
from cope_data._util.progress import log
from cope_data.balance.found_kinds import SearchableSource
from cope_data.dataset.card import write_card
from cope_data.dataset.manifest import CARD, CONFIG_FOLDERS, MANIFEST, Manifest, all_shards, is_shard
from cope_data.dataset.output import OutputArguments, Written
from cope_data.dataset.planning import OutputPlan, make_plan
from cope_data.dataset.reading_pass import read_outcomes
from cope_data.dataset.spill import Spill
from cope_data.dataset.writing import write_shards
from cope_data.episode import Episode
from cope_data.forecast import END_MARK, Layout, Row, Wording, choose_layout, layout_votes, leaks_end_mark
from cope_data.redaction import Redactor
from cope_data.settings import BuildSettings

_LARGE_ROWS_BYTES = 500_000_000
_LARGE_REPETITION = 30


@dataclass(frozen=True)
class BuildArguments(BuildSettings, OutputArguments):
    pass


@dataclass(frozen=True, repr=False)
class Built(Written):
    """A dataset on disk, and the mix of each of its splits."""

    layout: Layout
    rows: int
    """In the default config, copies included. With `episodes_only`, they were not written."""
    episodes_only: bool
    """Only the `episodes` config was written."""

    def summary(self) -> str:
        if self.episodes_only:
            episodes = sum(mix.kept_successes for mix in self.splits.values())
            return f"Wrote {plural(episodes, 'episode')} to {self.path}."
        return f"Wrote {plural(self.rows, 'row')} in the {self.layout} layout to {self.path}."


@takes(BuildArguments)
def build(args: BuildArguments) -> Built:
    """Turn logs or stores into a balanced dataset of forecasts that `datasets.load_dataset(out)` opens."""
    source, out = SearchableSource(args.sources, args), as_path(args.out)
    with locked(out):
        _check_output(out, args.overwrite)
        with atomic_folder(out) as draft, TemporaryFile(dir=draft) as file:
            manifest, built = _write(draft, Spill(file), source, args)
        _remove_earlier_shards(out, manifest)
    for warning in built.warnings:
        log.warning(warning)
    return built


def _write(
    draft: Path, spill: Spill, source: SearchableSource, args: BuildArguments
) -> tuple[Manifest, Built]:
    targets, redactor = args.targets, Redactor(keep=args.keep_secrets)
    votes: Counter[tuple[int, int]] = Counter()
    leaking: list[str] = []

    def keep(episode: Episode, rows: list[Row]) -> None:
        spill.add(episode, rows)
        votes[layout_votes(episode, targets)] += 1
        if [turn for turn in episode.turns if END_MARK in turn.action and leaks_end_mark(turn.action)]:
            leaking.append(episode.id)

    everything = read_outcomes(source, targets, redactor, keep)
    spill.flush()
    plan = make_plan(everything, source, args, targets, redactor)
    layout = choose_layout(votes.elements()) if args.layout == "auto" else args.layout
    wording = Wording.asking_for(args.actions, layout)
    manifest = Manifest(
        fingerprint=digest(spill.checksum, plan.digest(), targets, wording),
        targets=targets,
        wording=wording,
        splits=plan.sizes,
        sources=redactor.value(source.names, "a source's name"),
        settings=redactor.value(_recorded(args), "a setting"),
    )
    if not args.episodes_only:
        _announce_size(spill)
    row_bytes = write_shards(draft, spill, plan.kept, manifest)
    manifest.write(draft)
    cautions = plan.cautions + _unloadable(spill, plan)
    write_card(draft, manifest, plan, row_bytes, cautions, redactor)

    warnings = source.warnings() + source.schema_warnings() + plan.warnings
    respelled = sum(needing for needing, _ in votes.elements()) if layout == "list" else 0
    warnings += _changed_targets(leaking, respelled) + redactor.warnings() + cautions
    rows = sum(size.rows for size in plan.sizes.values())
    return manifest, Built(
        layout,
        rows,
        args.episodes_only,
        path=as_path(args.out),
        splits=plan.mixes,
        draw=plan.draw,
        secrets=redactor.sorts.total(),
        warnings=warnings,
    )


def _recorded(args: BuildArguments) -> dict[str, Any]:
    settings = {
        field.name: getattr(args, field.name) for field in fields(BuildSettings) if field.name != "force"
    }
    return settings | args.recorded()


def _announce_size(spill: Spill) -> None:
    """Before the rows are written, while stopping still saves something."""
    if spill.row_bytes > max(_LARGE_ROWS_BYTES, _LARGE_REPETITION * spill.episode_bytes):
        log.warning(
            f"Each row repeats its history, so {spill.episode_bytes / 1e6:,.1f} MB of episodes will be about "
            f"{spill.row_bytes / 1e6:,.0f} MB of rows once loaded, though far less on disk. "
            "--episodes-only writes the `episodes` config alone, which is all that `cope fit` reads."
        )


def _changed_targets(leaking: list[str], respelled: int) -> list[str]:
    warnings = []
    if leaking:
        warnings.append(
            f"The agent wrote a forecast's {END_MARK} in {plural(len(leaking), 'success')} "
            f"({first_few(leaking)}). Of such a turn, only the first action is a target."
        )
    if respelled:
        warnings.append(
            f"The list layout respells tool calls and multi-line actions as one line of text (up to "
            f"{respelled:,} here), which a model may come to prefer to its own spelling. "
            "--layout turns keeps them as they are."
        )
    return warnings


def _check_output(out: Path, overwrite: bool) -> None:
    # A first build that was killed as it moved into an empty folder leaves shards and no manifest.
    is_dataset = (out / MANIFEST).is_file() or bool(all_shards(out))
    ours = {*CONFIG_FOLDERS, MANIFEST, CARD} if is_dataset else set()
    # Hidden entries, such as .git, are left as they are.
    refuse_foreign(out, "a dataset", lambda path: path.name in ours or (is_dataset and path.name[0] == "."))
    if is_dataset and not overwrite:
        raise InputError(f"{out} already holds a dataset. Pass --overwrite to replace it.")
    for config in CONFIG_FOLDERS:
        refuse_foreign(out / config, "a dataset's shards", is_shard)


def _remove_earlier_shards(out: Path, manifest: Manifest) -> None:
    """Last of all, when neither the card nor the manifest names them any longer."""
    current = {path for config in manifest.config_folders for path in manifest.shards(out / config)}
    for path in set(all_shards(out)) - current:
        path.unlink()


def _unloadable(spill: Spill, plan: OutputPlan) -> list[str]:
    ids = plan.kept.filter(pl.col("read_id").is_in(spill.past_64_bits))["episode_id"]
    if ids.is_empty():
        return []
    return [
        f"`datasets` cannot decode an integer past 64 bits, as in the tools or calls of {first_few(ids)} "
        f"({plural(ids.len(), 'episode')}). `cope fit` can; for other trainers, log it as a string."
    ]
