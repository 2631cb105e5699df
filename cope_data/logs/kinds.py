"""Kinds of task: one spelling for each, and `--kind-from` as a field, a file, a dict or a function."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from cope_data._util.errors import InputError, first_few
from cope_data._util.files import as_path
from cope_data.encoded import decoded
from cope_data.episode import UNKNOWN_KIND, Episode
from cope_data.logs.containers.opening import FileLog
from cope_data.logs.records import Broken, NotALogError, by_field_name, label
from cope_data.logs.settings import KindFrom

KindOf = Callable[[Episode], object]

_FILE_SUFFIXES = {".csv", ".gz", ".json", ".jsonl", ".parquet", ".tsv", ".txt"}
_TASK_COLUMNS = ("task_id", "task", "id")
_FORMS = 'a JSON object such as {"7": "refund"}, or rows with `task_id` and `kind`'
_BLANKS = {"", "#n/a", "<na>", "n/a", "nan", "null", UNKNOWN_KIND}


@lru_cache(maxsize=4096)
def kind_key(name: str) -> str:
    """The same for `refund`, `Refund` and ` REFUND`, and `unknown` for whatever stands for no kind."""
    key = " ".join(unicodedata.normalize("NFC", name).casefold().split())
    return UNKNOWN_KIND if key in _BLANKS else key


def with_kind(episode: Episode, kind: object) -> Episode:
    name = label(kind, "A kind") or ""
    name = UNKNOWN_KIND if kind_key(name) == UNKNOWN_KIND else name
    return episode if name == episode.kind else replace(episode, kind=name)


class Spellings:
    """Each kind is written as it was first met."""

    def __init__(self) -> None:
        self._first = {UNKNOWN_KIND: UNKNOWN_KIND}
        self._changed: dict[str, str] = {}

    def unified(self, episode: Episode) -> Episode:
        first = self._first.setdefault(kind_key(episode.kind), episode.kind)
        if first == episode.kind:
            return episode
        self._changed[episode.kind] = first
        return replace(episode, kind=first)

    def warnings(self) -> list[str]:
        read_as = first_few(f"{other!r} as {first!r}" for other, first in self._changed.items())
        return [f"Kinds that differ only in case or spacing are one kind: read {read_as}."] if read_as else []


def resolve(kind_from: KindFrom) -> str | KindOf:
    """The path of a field, or a function that gives an episode's kind."""
    if isinstance(kind_from, Mapping):
        return _lookup(_pairs(kind_from), "kind_from")
    if callable(kind_from):
        return lambda episode: kind_from(decoded(episode))
    if not isinstance(kind_from, str | os.PathLike):
        raise InputError(f"kind_from takes a field, a file, a dict or a function, got {kind_from!r}.")
    path = as_path(kind_from)
    if path.is_file():
        return _lookup(_pairs_in(path), str(path))
    if not isinstance(kind_from, str) or path.suffix.lower() in _FILE_SUFFIXES:
        raise InputError(f"{path}, given with --kind-from, is not a file.")
    return kind_from


def _lookup(pairs: Iterable[tuple[Any, Any]], origin: str) -> KindOf:
    kinds: dict[str | None, str] = {}
    try:
        for task, kind in pairs:
            task, kind = label(task, "a task"), label(kind, "a kind")
            if task and kind and kind_key(kinds.setdefault(task, kind)) != kind_key(kind):
                raise ValueError(f"task {task!r} has the kinds {kinds[task]!r} and {kind!r}")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"In {origin}, {error}.") from error
    return lambda episode: kinds.get(f"{episode.env}/{episode.task_id}") or kinds.get(episode.task_id)


def _pairs(mapping: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """From {task: kind}, or from {kind: [tasks]}."""
    for key, value in mapping.items():
        yield from (
            ((task, key) for task in value) if isinstance(value, list | tuple | set) else [(key, value)]
        )


def _pairs_in(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        for record in FileLog(path, ("kind",)).records():
            if not isinstance(record.value, dict):
                raise record.error(
                    record.value.cause if isinstance(record.value, Broken) else f"give {_FORMS}"
                )
            row = by_field_name(record.value)
            column = next((name for name in _TASK_COLUMNS if name in row), None)
            if column is None and "kind" not in row:
                yield from _pairs(record.value)
            elif column is None or "kind" not in row:
                raise record.error(f"it has the fields {', '.join(row)}. Give {_FORMS}")
            else:
                task = label(row[column], "a task")
                yield (f"{row['env']}/{task}" if row.get("env") else task), row["kind"]
    except NotALogError as error:
        raise InputError(f"{path}, given with --kind-from, must hold {_FORMS}.") from error
