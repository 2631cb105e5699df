"""What `--outcomes` gives: a table, a mapping, a list of the ids that succeeded, or SWE-bench's reports."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from cope_data._util.errors import InputError, first_few
from cope_data._util.files import as_path
from cope_data.logs import swe_bench
from cope_data.logs.containers.opening import FileLog, dicts_log, table_log
from cope_data.logs.plain import read_episode
from cope_data.logs.records import MISSING, Broken, Fields, NotALogError, Record, by_field_name, find, label
from cope_data.logs.settings import ReadSettings

Key = Literal["id", "task_id"]
"""The field of an `Episode` that a join goes by."""

_TASK_COLUMNS = ("task_id", "instance_id", "example_id", "problem_id", "question_id", "task_name", "task")
_ID_COLUMNS = ("episode_id", "id", *_TASK_COLUMNS)
_OUTCOME_COLUMNS = (
    "success",
    "resolved",
    "passed",
    "pass",
    "correct",
    "outcome",
    "reward",
    "score",
    "result",
)


class OutcomeTable:
    """Outcomes under each kind of id that the file's ids may be."""

    def __init__(self, settings: ReadSettings) -> None:
        self.name = "`outcomes`"
        self.by: dict[Key, dict[str, bool | None]] = {"id": {}, "task_id": {}}
        self.conflicts: dict[Key, InputError] = {}
        self.otherwise: bool | None = None
        """False where only the successes are listed."""
        self.has_columns = False
        self.file: Path | None = None
        self._settings = settings
        for record in self._records(settings.outcomes):
            try:
                self._read(record)
            except ValueError as error:
                raise record.error(error) from error

    def _records(self, given: Any) -> Iterator[Record]:
        if isinstance(given, str | os.PathLike):
            self.file = path = as_path(given)
            self.name = str(path)
            files = sorted(path.rglob("report.json")) if path.is_dir() else [path]
            if not (files and files[0].is_file()):
                raise InputError(f"{path}, given with --outcomes, is no file or folder of SWE-bench reports.")
            for file in (FileLog(file, _ID_COLUMNS + _OUTCOME_COLUMNS) for file in files):
                try:
                    yield from file.records()
                except NotALogError:
                    yield Record(path, "read as a list of ids", _listed(file))
        elif table := table_log(given):
            yield from table.records()
        elif isinstance(given, Iterable):
            rows = [given] if isinstance(given, Mapping) else list(given)
            is_rows = rows and all(isinstance(row, Mapping) for row in rows)
            yield from dicts_log(rows if is_rows else [{"resolved": rows}], Path(self.name)).records()
        else:
            raise InputError(f"`outcomes` takes a file, a table, a dict or a list of ids, got {given!r}.")

    def _read(self, record: Record) -> None:
        if not isinstance(fields := record.value, dict):
            raise ValueError(fields.cause if isinstance(fields, Broken) else "expected an object with fields")
        row = by_field_name(fields)
        lists = [value for value in fields.values() if isinstance(value, list)]
        if report := swe_bench.as_report(fields, record.origin):
            self.otherwise = report.otherwise
            self._read_mapping(record, report.resolved)
        elif row.keys() & set(_ID_COLUMNS):
            self._read_row(record, row)
        elif len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]):  # {"results": [...]}
            for item in lists[0]:
                self._read(record._replace(value=item))
        elif lists or row.keys() & set(_OUTCOME_COLUMNS):
            raise ValueError(f"it has the fields {first_few(fields, 12)}, and no `task_id` or `episode_id`")
        else:
            self._read_mapping(record, fields)

    def _read_mapping(self, record: Record, outcomes: Fields) -> None:
        for name, value in outcomes.items():
            outcome = self._outcome_in(value) if isinstance(value, dict) else value
            self._add(record, {"id": name, "task_id": name}, outcome)

    def _read_row(self, record: Record, row: Fields) -> None:
        self.has_columns = True
        task = next((row[name] for name in (*_TASK_COLUMNS, "id") if name in row), None)
        ids: dict[Key, Any] = {"id": row.get("id"), "task_id": task}
        if is_list := len(row) == 1:  # one column, of the ids that succeeded
            self.otherwise = False
        outcome = is_list or self._outcome_in(record.value)
        self._add(record, {"id": row["episode_id"]} if "episode_id" in row else ids, outcome)

    def _outcome_in(self, fields: Fields) -> Any:
        named = self._settings.success_field
        for path in [named] if named else _OUTCOME_COLUMNS:
            if (value := find(fields, path)) is not MISSING:
                return value
        raise ValueError(
            f"it has the fields {first_few(fields, 12)}, and no `{named or 'success'}`. "
            "Name the outcome's field with --success-field"
        )

    def _add(self, record: Record, ids: dict[Key, Any], outcome: Any) -> None:
        success = read_episode({"success": outcome}, self._settings.success_reward).success
        names = {key: name for key, value in ids.items() if (name := label(value, "an id"))}
        if not names:
            raise ValueError("its id is blank")
        for key, name in names.items():
            if self.by[key].setdefault(name, success) != success and key not in self.conflicts:
                cause = f"{name!r} has two outcomes. To tell attempts apart, give each row an `episode_id`"
                self.conflicts[key] = record.error(cause)


def _listed(file: FileLog) -> Fields | Broken:
    """Ids in a JSON array, or one a line."""
    try:
        text = file.text().strip()
        return {"resolved": json.loads(text) if text[:1] == "[" else [*filter(str.strip, text.splitlines())]}
    except (ValueError, RecursionError) as error:
        return Broken(str(error))
