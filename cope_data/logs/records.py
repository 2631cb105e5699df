"""A record of a log, which knows where it stands, and the values that people put in its fields."""

import math
import re
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from cope_data._util.errors import InputError

T = TypeVar("T")

Fields = dict[str, Any]

MAX_NESTING = 100
TOO_DEEP = f"its JSON is nested too deeply (the limit is {MAX_NESTING} levels)"

MISSING = object()


class NotALogError(InputError):
    """The file is no log at all, rather than a broken one. In a folder, it is named and passed over."""


class Broken(NamedTuple):
    """Stands for the value of a record that could not be decoded."""

    cause: str


class Record(NamedTuple):
    origin: Path
    place: str
    value: Any

    def parse(self, shape: type[T]) -> T:
        return msgspec.convert(self.value, shape, strict=False)

    def error(self, cause: object) -> InputError:
        return InputError(f"{self.origin}, {self.place}: {cause}.")


@lru_cache(maxsize=4096)
def field_name(written: str) -> str:
    """`Task ID`, `taskId` and `task-id` are all `task_id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", written.strip()).lower()


def by_field_name(fields: Fields) -> Fields:
    named = {field_name(name): value for name, value in fields.items()}
    if len(named) < len(fields):  # two spellings of one name: the exact one wins
        named.update((name, value) for name, value in fields.items() if name in named)
    return named


def find(value: Any, path: str) -> Any:
    """What lies at a path such as `info.tags.0`, or else MISSING. A name may itself hold dots."""
    value = unpacked(value)
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)} | ({"-1": value[-1]} if value else {})
    if not isinstance(value, dict):
        return MISSING
    if path in value:
        return value[path]
    for name, item in value.items():
        if field_name(name) == field_name(path):
            return item
        head, rest = path[: len(name) + 1], path[len(name) + 1 :]
        if field_name(head) == f"{field_name(name)}." and (found := find(item, rest)) is not MISSING:
            return found
    return MISSING


def unpacked(value: Any) -> Any:
    """Tables often keep a list or an object as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return msgspec.json.decode(value)
        except msgspec.DecodeError:
            return value
    return value


def label(value: Any, what: str) -> str | None:
    """Task 7, "7" and the 7.0 that a data frame makes of it are one task."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip()) or None
    if value is None or is_blank(value):
        return None
    if isinstance(value, dict | list | tuple):
        raise ValueError(f"{what} must be text or a number, got a {type(value).__name__}")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_blank(value: object) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def check_nesting(value: Any) -> None:
    """For the free-form values that we keep: tool schemas and arguments."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [item.values() if isinstance(item, dict) else item for item in level if _nests(item)]
        if not groups:
            return
        level = [item for group in groups for item in group]
    raise ValueError(TOO_DEEP)


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)
