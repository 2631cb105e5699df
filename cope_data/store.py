"""The episode store: a folder of Parquet files, each whole, versioned and marked with what made it."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from cope_data._util.errors import InputError
from cope_data._util.files import StrPath, as_path, atomic_file, contents, refuse_foreign, refuse_newer
from cope_data._util.parquet import TableWriter
from cope_data.encoded import json_array
from cope_data.episode import Episode

FORMAT_VERSION = 2

_MARK = b"cope.store"
_PATTERN = "episodes-*.parquet"
# JSON text, because a struct inferred from several tools' schemas would give each the others' fields.
_JSON_COLUMNS = ("tools", "messages", "turns", "usage")
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "env": pa.string(),
        "task_id": pa.string(),
        "kind": pa.string(),
        "policy": pa.string(),
        "training_step": pa.int64(),
        "repeat": pa.int64(),
        "extra_try": pa.bool_(),
        "importance": pa.float64(),
        "status": pa.string(),
        "error": pa.string(),
        "success": pa.bool_(),
        "score": pa.float64(),
        "whole": pa.bool_(),
        "has_image": pa.bool_(),
        "rejections_known": pa.bool_(),
        "seconds": pa.float64(),
    }
    | dict.fromkeys(_JSON_COLUMNS, pa.string())
)


class _Mark(msgspec.Struct):
    format_version: int
    settings: dict[str, Any] = {}


@dataclass(frozen=True, init=False)
class Store:
    """Episodes on disk. Iterate to read them, in the order written."""

    path: Path

    def __init__(self, path: StrPath) -> None:
        object.__setattr__(self, "path", as_path(path))

    @classmethod
    def for_writing(cls, path: StrPath) -> "Store":
        """The store at a path that holds a store or nothing."""
        store = cls(path)
        refuse_foreign(store.path, "an episode store", is_store_file)
        return store

    def files(self) -> list[Path]:
        return [path for path in contents(self.path) if is_store_file(path)]

    def __iter__(self) -> Iterator[Episode]:
        """An episode that was tried again after an error is given once, as it last ended."""
        latest = {episode_id: place for place, (episode_id, _) in enumerate(self._statuses())}
        everything = chain.from_iterable(map(read_file, self.files()))
        return (episode for place, episode in enumerate(everything) if latest.get(episode.id) == place)

    def __len__(self) -> int:
        return len(self.statuses())

    def statuses(self) -> dict[str, str]:
        """Each episode's status by its id, without reading any message."""
        return dict(self._statuses())

    def settings(self) -> list[dict[str, Any]]:
        """What made each file."""
        marks = []
        for path in self.files():
            with _opened(path) as (_, mark):
                marks.append(mark.settings)
        return marks

    def add(self, episodes: Iterable[Episode], settings: Mapping[str, Any]) -> int:
        """Write the episodes as one new file, all or none, and return how many there were."""
        remaining = iter(episodes)
        if (first := next(remaining, None)) is None:
            return 0
        number = max((int(path.name.split("-")[1]) + 1 for path in self.files()), default=0)
        # The number keeps the order; the random part keeps two writers apart.
        name = f"episodes-{number:06d}-{uuid.uuid4().hex[:8]}.parquet"
        schema = _SCHEMA.with_metadata({_MARK: msgspec.json.encode(_Mark(FORMAT_VERSION, dict(settings)))})
        with atomic_file(self.path / name) as draft, TableWriter(lambda _: draft, schema) as writer:
            for episode in chain([first], remaining):
                row = msgspec.structs.asdict(episode)
                row["messages"] = msgspec.Raw(json_array(episode.messages))
                texts = {column: msgspec.json.encode(row[column]) for column in _JSON_COLUMNS}
                row |= {column: text.decode() for column, text in texts.items()}
                writer.add(row, size=sum(map(len, texts.values())))
        return writer.rows

    def _statuses(self) -> Iterator[tuple[str, str]]:
        for path in self.files():
            with _opened(path) as (file, _):
                yield from zip(*file.read(["id", "status"]).to_pydict().values(), strict=True)


def is_store_file(path: Path) -> bool:
    return path.match(_PATTERN) and path.name.split("-")[1].isdigit()


def read_file(path: Path) -> Iterator[Episode]:
    with _opened(path) as (file, mark):
        for group in range(file.num_row_groups):
            for row in file.read_row_group(group).to_pylist():
                decoded = {name: msgspec.json.decode(row[name]) for name in _JSON_COLUMNS if name in row}
                episode = msgspec.convert(row | decoded, Episode)
                yield _from_version_1(episode, mark) if mark.format_version == 1 else episode


def _from_version_1(episode: Episode, mark: _Mark) -> Episode:
    """Its importer knew these benchmarks' rejections, and of other logs only those that were marked."""
    known = (
        "imported" not in mark.settings
        or episode.env.partition("/")[0] in ("alfworld", "scienceworld", "tau1", "tau2")
        or not all(turn.valid for turn in episode.turns)
    )
    return msgspec.structs.replace(episode, rejections_known=known)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[pq.ParquetFile, _Mark]]:
    try:
        with pq.ParquetFile(path) as file:
            text = (file.schema_arrow.metadata or {}).get(_MARK)
            if text is None:
                raise InputError(f"{path} is a Parquet file, but not of an episode store.")
            mark = msgspec.json.decode(text, type=_Mark)
            refuse_newer(path, mark.format_version, FORMAT_VERSION)
            yield file, mark
    except (pa.ArrowException, OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} cannot be read as part of an episode store: {error}") from error
