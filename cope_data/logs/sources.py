"""Logs, folders, stores and tables as one stream of episodes, with a report of whatever was left out."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from cope_data._util.arguments import takes
from cope_data._util.errors import InputError, first_few
from cope_data._util.files import as_path
from cope_data._util.processes import ProcessPool
from cope_data._util.progress import log
from cope_data.episode import Episode
from cope_data.logs import kinds
from cope_data.logs.containers.opening import FileLog, Log
from cope_data.logs.duplicates import Ledger
from cope_data.logs.finding import Found, Part
from cope_data.logs.finding import Sources as Sources
from cope_data.logs.joining import Everything, ReportJoin, TableJoin
from cope_data.logs.outcome_table import OutcomeTable
from cope_data.logs.read_report import ReadReport
from cope_data.logs.reading import Reading
from cope_data.logs.records import MISSING, NotALogError, find
from cope_data.logs.settings import AUTO, ReadSettings
from cope_data.logs.tool_schemas import read_tools
from cope_data.store import Store

_FLAGS = {
    "messages": "--messages-field",
    "success": "--success-field",
    "task_id": "--task-field",
    "kind": "--kind-from",
}
_STORED_LABELS = ("env", "task_id", "kind", "policy")
_BYTES_FOR_WORKERS = 32 << 20  # less is read in the time that they take to start
_MOST_WORKERS = 4  # more would only wait for the pass that takes their episodes


class Source:
    """Episodes that can be read more than once. After a whole pass, the warnings describe it."""

    finds_kinds = False

    def __init__(self, sources: Sources, settings: ReadSettings, *, brief_failures: bool = False) -> None:
        """`brief_failures` saves time for a caller that only counts failures: they may lack later steps."""
        self._table = None if settings.outcomes is None else OutcomeTable(settings)
        # With --outcomes, --success-field names a field of that table.
        success_field = None if self._table else settings.success_field
        given = {field.name: getattr(settings, field.name) for field in fields(ReadSettings)}
        given["success_field"] = success_field
        if settings.kind_from == AUTO:
            if not self.finds_kinds:
                raise InputError(
                    "--kind-from auto is for audit, build and export, which find the kinds anew."
                )
            given["kind_from"] = None
        self._settings = ReadSettings(**given)
        self._recorded = settings.recorded()
        self._found = Found(sources, success_field, self._table.file if self._table else None)
        self.names = self._found.names
        self._tools = read_tools(as_path(settings.tools)) if settings.tools else ()
        kind_from = None if given["kind_from"] is None else kinds.resolve(given["kind_from"])
        self._kind_field = kind_from if isinstance(kind_from, str) else None
        self._kind_of = None if isinstance(kind_from, str) else kind_from
        may_succeed_later = self._table or self._found.reports
        self._brief = brief_failures and not (may_succeed_later or callable(settings.kind_from))
        self.report = ReadReport()
        """Of the last pass."""
        self._last_reading = self._reading(self.report)

    def __str__(self) -> str:
        return first_few(self._found.shown) or "the input"

    def __iter__(self) -> Iterator[Episode]:
        return self._episodes(None, None)

    @contextmanager
    def scan(self, new_to: Store | None = None) -> Iterator[Iterator[Episode]]:
        """One pass on several cores, less what a store holds. Messages may be `EncodedMessages`."""
        files = [part.content.origin for part in self._found.parts if isinstance(part.content, FileLog)]
        is_large = sum(file.stat().st_size for file in files) >= _BYTES_FOR_WORKERS
        cores = pa.cpu_count()
        with ProcessPool(min(cores, _MOST_WORKERS) if cores > 1 else 0) as workers:
            yield self._episodes(new_to, workers if is_large else None)

    def _episodes(self, store: Store | None, workers: ProcessPool | None) -> Iterator[Episode]:
        report = self.report = ReadReport(runs=self._found.runs, not_logs=list(self._found.not_logs))
        reading, ledger, spellings = self._reading(report, workers), Ledger(), kinds.Spellings()
        self._last_reading = reading
        is_alone = len(self._found.parts) == 1 and (store is None or not store.files())
        reading.reader.trims_messages = self._brief and is_alone
        if store is not None:
            imports = self._imports_to(store)
            for stored in store:
                ledger.admit(spellings.unified(stored), named_again=bool(imports))
            ledger.flags_changed = any(flags != self._recorded for flags in imports)
        for part in self._found.parts:
            try:
                for episode in self._admitted(part, reading, ledger, is_alone):
                    if episode is None:
                        report.duplicates[part.origin] += 1
                    else:
                        yield self._completed(spellings.unified(episode), part.origin)
            except NotALogError:
                if not part.in_folder:
                    raise
                if not self._found.is_by_product(path := Path(part.origin)):
                    report.not_logs.append(path)
        if not (report.episodes or report.duplicates):
            raise InputError(" ".join([f"There are no episodes in {self}.", *self.warnings()[:10]]))
        self._refuse_idle_flags(reading)
        report.notes += spellings.warnings()
        if isinstance(self._join, TableJoin):
            report.notes += self._join.warnings()

    def warnings(self) -> list[str]:
        """What was left out, or changed."""
        found, settings = self.report.warnings(), self._settings
        stores = [part.origin for part in self._found.parts if not isinstance(part.content, Log)]
        names_fields = settings.task_field or settings.messages_field or settings.success_field
        if stores and (names_fields or (settings.success_reward is not None and not self._table)):
            found.append(
                f"The episodes of {first_few(stores)} keep their tasks, messages and outcomes: "
                "the flags for those apply only to logs."
            )
        return found

    def caveats(self) -> list[str]:
        """What the stores record of their own tasks, such as that they are generated."""
        stores = (part.content for part in self._found.parts if isinstance(part.content, Store))
        return sorted({mark["caveat"] for store in stores for mark in store.settings() if mark.get("caveat")})

    def advice(self, field: str) -> str:
        """A sentence to append, with a flag that finds the `messages` or `success` that the logs lacked."""
        return self._last_reading.advice(field)

    def files(self) -> dict[str, list[str]]:
        """Every file that a warning is about, where that names only the first few."""
        report = self.report
        return {
            "not_logs": list(map(str, report.not_logs)),
            "duplicates": list(report.duplicates),
            "not_whole": list(report.not_whole | report.with_image),
        }

    def schema_warnings(self) -> list[str]:
        """Tools that a model would be trained to call without being told of them."""
        return self.report.schema_warnings()

    def _reading(self, report: ReadReport, workers: ProcessPool | None = None) -> Reading:
        return Reading(self._settings, self._kind_field, report, brief=self._brief, workers=workers)

    @cached_property
    def _join(self) -> ReportJoin | TableJoin:
        if self._table:
            return TableJoin(self._table, self._everything(), self)
        return ReportJoin(self._found.reports, self._everything())

    def _everything(self) -> Everything:
        reading = self._reading(ReadReport())
        for part in self._found.parts:
            with suppress(NotALogError) if part.in_folder else nullcontext():
                yield from ((part.origin, episode) for episode in self._as_logged(part, reading))

    def _admitted(
        self, part: Part, reading: Reading, ledger: Ledger, is_alone: bool
    ) -> Iterator[Episode | None]:
        episodes = self._labelled(part, reading)
        if isinstance(part.content, Log):
            episodes = self.report.noting_repeated_ids(episodes)
            if is_alone:  # no two of its episodes are named after the same place
                log = part.content
                return (each if each.id.startswith(log.digest) else ledger.admit(each) for each in episodes)
            return ledger.admit_log(part.content, episodes, self._labelled(part, self._reading(ReadReport())))
        named_again = isinstance(part.content, Store) and bool(self._imports_to(part.content))
        return (ledger.admit(episode, named_again=named_again) for episode in episodes)

    def _imports_to(self, store: Store) -> list[dict[str, Any]]:
        """The flags of each import of these sources, going by names alone. Sources in memory have none."""
        marks = [(mark.pop("imported"), mark) for mark in store.settings() if "imported" in mark]
        return [flags for names, flags in marks if names == self.names or set(names) & set(self.names)]

    def _labelled(self, part: Part, reading: Reading) -> Iterator[Episode]:
        join = self._join
        for logged in self._as_logged(part, reading):
            episode = join.joined(part.origin, logged)
            yield kinds.with_kind(episode, self._kind_of(episode) if self._kind_of else episode.kind)

    def _as_logged(self, part: Part, reading: Reading) -> Iterator[Episode]:
        if isinstance(part.content, Log):
            return reading.episodes(part.content)
        return (self._with_stored_kind(episode, part.origin, reading) for episode in part.content)

    def _with_stored_kind(self, episode: Episode, origin: str, reading: Reading) -> Episode:
        """It has no record left to look into, only the labels of an `Episode`."""
        if (path := self._kind_field) is None:
            return episode
        kind = find({name: getattr(episode, name) for name in _STORED_LABELS}, path)
        if kind is MISSING:
            raise InputError(
                f"The episodes of {origin} have no field `{path}`, only {', '.join(_STORED_LABELS)}. "
                "Give --kind-from a file that maps tasks to kinds, or read the logs themselves."
            )
        reading.reader.found.add("kind")
        return kinds.with_kind(episode, kind)

    def _completed(self, episode: Episode, origin: str) -> Episode:
        self.report.count(episode, origin, wants_kind=self._settings.kind_from is not None)
        if episode.tools:
            return episode
        calling = [] if episode.success is False else [turn for turn in episode.turns if turn.calls]
        if self._tools:
            called = {name for turn in calling if turn.valid for name in turn.calls}
            self.report.undescribed_tools |= called - {tool["function"]["name"] for tool in self._tools}
            return replace(episode, tools=self._tools)
        if calling and "<tools>" not in episode.messages[0]["content"]:  # a raw prompt may list them
            self.report.without_schemas[origin] += 1
        return episode

    def _refuse_idle_flags(self, reading: Reading) -> None:
        """A field or a mapping that fits no episode is a mistake."""
        reader = reading.reader
        for field, path in reader.named.items():
            if reader.first_fields and field not in reader.found:
                raise InputError(
                    f"No record of {self} has a value at `{path}`, given with {_FLAGS[field]}. "
                    f"The first has the fields {first_few(reader.first_fields, 12)}."
                )
        if 0 < self.report.without_kind.total() == self.report.episodes and not self.report.duplicates:
            raise InputError(
                f"--kind-from gives no episode of {self} a kind. A mapping goes by `task_id`, "
                "or by the field that --task-field names."
            )


@dataclass(frozen=True)
class ReadArguments(ReadSettings):
    sources: Sources
    """A log, folder, store, `hf://` path, frame or dataset; or a list of those, dicts or episodes."""


@takes(ReadArguments)
def read_episodes(args: ReadArguments) -> Iterator[Episode]:
    """Stream the episodes of any logs, stores and tables. Warnings go to the `cope` logger at the end."""
    source = Source(args.sources, args)
    yield from source
    for warning in source.warnings():
        log.warning(warning)
