"""One log's records as episodes, under the user's settings."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice
from typing import Any

from msgspec.structs import replace

from cope_data._util.errors import InputError, first_few
from cope_data._util.processes import ProcessPool
from cope_data._util.secrets import without_secrets
from cope_data.episode import Episode
from cope_data.logs.advice import TaskFields, Trial, messages_flag, success_flag
from cope_data.logs.chat import opens_with_greeting
from cope_data.logs.containers.opening import FileLog, Log, MemoryLog
from cope_data.logs.formats import PLAIN, TAU2, Format, known_formats
from cope_data.logs.plain import UnclearRewardError
from cope_data.logs.prompt_pairs import is_pair
from cope_data.logs.read_ahead import EpisodeBlock, ReadAhead
from cope_data.logs.read_report import ReadReport
from cope_data.logs.record_reader import RecordReader
from cope_data.logs.records import (
    MISSING,
    TOO_DEEP,
    Broken,
    Fields,
    NotALogError,
    Record,
    by_field_name,
    field_name,
    find,
    is_blank,
)
from cope_data.logs.settings import ReadSettings

# `value` is Windows PowerShell's. Not just any list: one episode's steps would pass for episodes.
_WRAPPERS = {"data", "episodes", "items", "records", "results", "rollouts", "runs", "trajectories", "value"}
_SHARED_LABELS = {"env", "kind", "policy", "task_id", "training_step"}
_READABLE = (dict, EpisodeBlock)
_TRIAL_RECORDS = 20
_TRIAL_SETTINGS = ("messages_field", "success_field", "success_reward", "task_field")


class Reading:
    """One pass over some logs."""

    def __init__(
        self,
        settings: ReadSettings,
        kind_field: str | None,
        report: ReadReport,
        *,
        brief: bool = False,
        workers: ProcessPool | None = None,
    ) -> None:
        """What `workers` read has `EncodedMessages`."""
        self._settings, self._report, self._workers = settings, report, workers
        paths = {
            "messages": settings.messages_field,
            "success": settings.success_field,
            "task_id": settings.task_field,
            "kind": kind_field,
        }
        self._named = {field: path for field, path in paths.items() if path}
        self.reader = RecordReader(self._named, settings.success_reward, settings.outcomes is not None, brief)
        self._task_fields = TaskFields()
        self._lacking: dict[str, tuple[Log, Fields]] = {}
        """The first log without `messages`, and the first without `success`, each with its first record."""
        self._has_read = False

    def episodes(self, log: Log) -> Iterator[Episode]:
        skipped_before, ahead = len(self._report.skipped), ReadAhead(self._needs_no_records)
        records = self._objects(log.records(ahead) if isinstance(log, FileLog) else log.records(), log)
        if (first := next(records, None)) is None:
            if len(self._report.skipped) == skipped_before:
                raise NotALogError(f"{log.origin} is empty.")
            return
        log_format, wrapper = self._recognise(first, log)
        records = chain([first], records)
        if wrapper:
            records = self._objects(_unwrapped(records, wrapper), log)
        elif self._workers and isinstance(log, FileLog) and log_format.suits_workers:
            ahead.start(self._workers, log, self.reader, log_format)
        numbers = count()
        for record in self._objects(log_format.regroup(records), log):
            if isinstance(record.value, EpisodeBlock):
                yield from self._of_block(record.value, log, numbers)
                continue
            number = next(numbers)
            if (episode := self._episode(record, log_format, log)) is None:
                continue
            self._has_read = True
            if log_format is not TAU2 and opens_with_greeting(episode):  # there, it is known to be one
                self._report.greeted[str(log.origin)] += 1
            if self._watches(episode):
                self._task_fields.watch(record.value, episode)
            if number == 0 and not episode.turns:
                self._lacking.setdefault("messages", (log, record.value))
            if number == 0 and episode.success is None:
                self._lacking.setdefault("success", (log, record.value))
            yield episode if episode.id else replace(episode, id=f"{log.digest}-{number}")
        self._report.likely_task_fields -= self._task_fields.names()
        self._report.likely_task_fields |= self._task_fields.likely()

    def advice(self, field: str) -> str:
        """A sentence to append, with a flag that was tried and finds the missing `messages` or `success`."""
        if field not in self._lacking:
            return ""
        log, first = self._lacking[field]
        find_flag = messages_flag if field == "messages" else success_flag
        flag = find_flag(first, self._trial(log))
        return f" Pass {flag}." if flag else ""

    def _of_block(self, block: EpisodeBlock, log: Log, numbers: Iterator[int]) -> list[Episode]:
        self._has_read = True
        if block.greeted:
            self._report.greeted[str(log.origin)] += block.greeted
        numbered = zip(block.episodes, numbers, strict=False)
        return [each if each.id else replace(each, id=f"{log.digest}-{n}") for each, n in numbered]

    def _needs_no_records(self, episodes: list[Episode]) -> bool:
        return len(self.reader.found) == len(self._named) and not any(map(self._watches, episodes))

    def _watches(self, episode: Episode) -> bool:
        return episode.task_id is None and "task_id" not in self._named and self._task_fields.wants_more

    def _episode(self, record: Record, log_format: Format, log: Log) -> Episode | None:
        try:
            return self.reader.read(record, log_format)
        except UnclearRewardError as error:
            theirs = f"`{self._named.get('success', 'success')}`"
            raise record.error(str(error).replace("`success`", theirs, 1)) from error
        except (ValueError, RecursionError) as error:
            self._refuse(record, TOO_DEEP if isinstance(error, RecursionError) else str(error), log)
            return None

    def _trial(self, log: Log) -> Trial:
        first_records: list[Record] = []
        with suppress(InputError):  # the fault at hand is the one to report
            first_records += islice(log.records(), _TRIAL_RECORDS)
        given = {name: getattr(self._settings, name) for name in _TRIAL_SETTINGS}
        return partial(_try_reading, MemoryLog(log.origin, lambda: iter(first_records)), **given)

    def _recognise(self, first: Record, log: Log) -> tuple[Format, str | None]:
        """The format, and the name of the list that holds the episodes, if they are wrapped."""
        outer = self._format_of(first.value)
        if outer and self._has_history(first.value, outer):
            return outer, None
        # The episodes may be wrapped, as in {"run": 3, "episodes": [...]}, even beside a mean `reward`.
        for name, items in first.value.items():
            is_objects = isinstance(items, list) and items and isinstance(items[0], dict)
            inner = self._format_of(items[0]) if is_objects and field_name(name) in _WRAPPERS else None
            if inner and (not outer or self._has_history(items[0], inner)):
                return inner, name
        if outer:
            return outer, None
        raise NotALogError(
            f"{first.origin} is in no format that CoPE reads: {first.place} has the fields "
            f"{first_few(first.value, 12)}. {self._how_to_read(first.value, log)}"
        )

    def _how_to_read(self, first: Fields, log: Log) -> str:
        trial = self._trial(log)
        if flags := list(filter(None, [messages_flag(first, trial), success_flag(first, trial)])):
            return f"It reads with {' '.join(flags)}."
        return (
            "A plain log has `messages` and `success`, and `cope_data.register_reader` adds a format. "
            f"The formats are {', '.join(known.name for known in known_formats())}."
        )

    def _format_of(self, first: Fields) -> Format | None:
        if known := next((known for known in known_formats() if known.recognises(first)), None):
            return known
        paths = (self._named.get("messages"), self._named.get("success"))
        return PLAIN if any(path and find(first, path) is not MISSING for path in paths) else None

    def _has_history(self, first: Fields, log_format: Format) -> bool:
        if log_format is not PLAIN or find(first, self._named.get("messages", "messages")) is not MISSING:
            return True
        return is_pair(by_field_name(first))

    def _objects(self, records: Iterable[Record], log: Log) -> Iterator[Record]:
        for record in records:
            if isinstance(record.value, _READABLE) and record.value:
                yield record
            elif isinstance(record.value, Broken):
                self._refuse(record, record.value.cause, log)
            else:
                self._refuse(record, f"expected an object with fields, got {record.value!r:.40}", log)

    def _refuse(self, record: Record, cause: str, log: Log) -> None:
        error = record.error(without_secrets(cause))
        if self._settings.skip_bad:
            self._report.skip(error)
        elif self._skipping_helps(cause, log):
            raise InputError(f"{error} To go on without it, pass --skip-bad.")
        else:
            raise error

    def _skipping_helps(self, cause: str, log: Log) -> bool:
        # To look past a record that is over a limit would cost what the limit is there to save.
        return self._has_read or ("limit" not in cause and bool(self._trial(log)(skip_bad=True)))


class _TrialReading(Reading):
    """It gives no advice, which would take trials of its own."""

    def _how_to_read(self, first: Fields, log: Log) -> str:
        return ""

    def _skipping_helps(self, cause: str, log: Log) -> bool:
        return False


def _try_reading(log: Log, **settings: Any) -> list[Episode]:
    try:
        return list(_TrialReading(ReadSettings(**settings), None, ReadReport()).episodes(log))
    except InputError:
        return []


def _unwrapped(records: Iterable[Record], name: str) -> Iterator[Record]:
    for record in records:
        if isinstance(items := record.value.get(name), list):
            # As in {"task_id": 7, "rollouts": [...]}, a label beside the list holds for all in it.
            beside = by_field_name(record.value).items()
            shared = {
                key: value for key, value in beside if key in _SHARED_LABELS and type(value) in (str, int)
            }
            for number, item in enumerate(items, 1):
                if shared and isinstance(item, dict):
                    own = by_field_name(item)
                    item = item | {key: value for key, value in shared.items() if is_blank(own.get(key))}
                yield Record(record.origin, f"item {number} of `{name}` ({record.place})", item)
        else:
            yield record._replace(value=Broken(f"it has no list `{name}`, as the first record does"))
