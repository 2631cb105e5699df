"""Finding the kinds of a log: each task's opening is set aside as it is read, and searched afterwards."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile

import polars as pl

from cope_data._util.hashing import digest
from cope_data._util.processes import ProcessPool
from cope_data.analysis.statistics import rated
from cope_data.balance.outcomes import TASK
from cope_data.balance.rule_search import MIN_TASKS, find_rules, sampled
from cope_data.balance.rules import Opening, Rule, apply_rules
from cope_data.episode import UNKNOWN_KIND, Episode
from cope_data.logs.settings import AUTO, ReadSettings
from cope_data.logs.sources import Source, Sources
from cope_data.store import Store

_BYTES_IN_MEMORY = 1 << 24
_OPENINGS_A_BATCH = 4000
_OPENING = Opening._fields


@dataclass(frozen=True)
class KindSearch:
    outcomes: pl.DataFrame
    """With each episode's `found_kind`, which is its given kind where no rule applies."""
    rules: list[Rule]
    why_none: str
    """A sentence, if there are no rules."""


class SearchableSource(Source):
    """A source that takes `--kind-from auto`. An audit searches without it too, and reads failures whole."""

    finds_kinds = True

    def __init__(self, sources: Sources, settings: ReadSettings, *, for_audit: bool = False) -> None:
        super().__init__(sources, settings, brief_failures=not for_audit)
        self.uses_found_kinds = settings.kind_from == AUTO
        self._wants_openings = for_audit or self.uses_found_kinds
        self._openings = _Openings()

    def _episodes(self, store: Store | None, workers: ProcessPool | None) -> Iterator[Episode]:
        episodes = super()._episodes(store, workers)
        wanted, self._wants_openings = self._wants_openings, False
        return map(self._openings.note, episodes) if wanted else episodes

    def search(self, outcomes: pl.DataFrame, learn_from: pl.Expr | None = None) -> KindSearch:
        """After a pass, find rules from some or all of its counted outcomes, and apply them to all."""
        table = self._openings.joined_to(outcomes)
        opened = table.drop_nulls(_OPENING)
        tasks = _sampled_tasks(opened if learn_from is None else opened.filter(learn_from))
        rules = find_rules(self._openings.read(tasks), tasks["rate"].to_list(), tasks["kind"].to_list())
        if not rules:
            return KindSearch(outcomes.with_columns(found_kind="kind"), [], _why_none(opened, tasks))
        keys = ("kind", *_OPENING)
        distinct = opened.filter(pl.col("kind").is_in({rule.within for rule in rules})).select(keys).unique()
        found = [
            kind
            for batch in distinct.iter_slices(_OPENINGS_A_BATCH)
            for kind in apply_rules(rules, self._openings.read(batch), batch["kind"].to_list())
        ]
        table = table.join(
            distinct.with_columns(found_kind=pl.Series(found)), keys, "left", maintain_order="left"
        )
        return KindSearch(table.with_columns(pl.coalesce("found_kind", "kind")).drop(_OPENING), rules, "")


def _sampled_tasks(outcomes: pl.DataFrame) -> pl.DataFrame:
    """Episodes without a task id that open alike are taken for one task, or no task would be held out."""
    tasks = (
        rated(outcomes)
        .group_by("kind", "env", *_OPENING, own=pl.when("has_task_id").then("task_id"))
        .agg(pl.col("task_id").min(), rate=pl.col("success").mean())
    )
    return sampled(tasks.sort(TASK))


def _why_none(opened: pl.DataFrame, searched: pl.DataFrame) -> str:
    none = "No kinds were found" if (opened["kind"] == UNKNOWN_KIND).all() else "No finer kinds were found"
    if opened.is_empty():
        return f"{none}, since no episode shows what the agent was given."
    if searched.is_empty():
        return f"{none}: the search needs {MIN_TASKS} tasks, of one kind if they have kinds."
    return f"{none}: no rule on what the agent was given predicts success on held-out tasks."


class _Openings:
    """One opening for each task. A text is known by its hash, and waits on disk once they are many."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[int, tuple[int, int]] = {}
        self._held: dict[tuple[str, str | None, str | None], tuple[int, int]] = {}

    def note(self, episode: Episode) -> Episode:
        # A log that starts midway opens with what the agent did, and so may an extra try: "You failed. ..."
        tells_outcome = episode.extra_try or not (episode.whole or episode.has_image)
        if tells_outcome or not any(opening := Opening.of(episode)):
            return episode
        key = episode.env, episode.task_id, episode.id if episode.task_id is None else None
        hashes, held = (hash(opening.request), hash(opening.instructions)), self._held.get(key)
        # A simulated user opens each try differently. The lot favours no order, outcome or wording.
        if held is None or (
            held != hashes and digest(key, opening) < digest(key, list(map(self._text, held)))
        ):
            self._held[key] = hashes
            for name, text in zip(hashes, opening, strict=True):
                if name not in self._places:
                    self._places[name] = self._file.seek(0, os.SEEK_END), self._file.write(text.encode())
        return episode

    def joined_to(self, outcomes: pl.DataFrame) -> pl.DataFrame:
        """With the hashes of each episode's `request` and `instructions`, or nulls."""
        has_task = pl.col("has_task_id")
        keys = outcomes.select(
            "env", pl.when(has_task).then("task_id"), pl.when(~has_task).then("episode_id")
        )
        held = [self._held.get(key, (None, None)) for key in keys.iter_rows()]
        return outcomes.with_columns(
            pl.Series(name, [hashes[place] for hashes in held], pl.Int64)
            for place, name in enumerate(_OPENING)
        )

    def read(self, tasks: pl.DataFrame) -> list[Opening]:
        texts = {name: self._text(name) for part in _OPENING for name in tasks[part].unique()}
        return [Opening(texts[request], texts[rest]) for request, rest in tasks.select(_OPENING).iter_rows()]

    def _text(self, name: int) -> str:
        start, size = self._places[name]
        self._file.seek(start)
        return self._file.read(size).decode()
