"""Successes wait on disk between the two passes of a build, so that the logs are read only once."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import IO, Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from cope_data._util import parquet
from cope_data.dataset.columns import TURN, Counts, array, json_texts, lists, offsets
from cope_data.dataset.floats import respelled
from cope_data.encoded import json_lines, only_text
from cope_data.episode import Episode, Turn
from cope_data.forecast import Row, action_alone
from cope_data.messages import for_template

_MSGPACK_FLOAT = b"\xcb"


def batch_bytes() -> int:
    """So many bytes of episodes make a row group or two, once each history is repeated."""
    return parquet.ROW_GROUP_BYTES // 4


class Spill:
    """Arrow batches with a row an episode: the `episodes` config less its labels, and what its rows need."""

    def __init__(self, file: IO[bytes]) -> None:
        self.ids: list[str] = []
        self.checksum = 0
        self.past_64_bits: set[str] = set()
        """The episodes that hold an integer which `datasets` cannot load."""
        self.episode_bytes = 0
        self.row_bytes = 0
        """Roughly what the rows will hold, with each history repeated."""
        self._file = file
        self._batch_sizes: list[int] = []
        self._start_batch()

    def add(self, episode: Episode, rows: list[Row]) -> None:
        tools: Sequence[Any] = episode.tools
        messages: Sequence[Any] = episode.messages
        calling: Sequence[Any] = ()
        if tools or not only_text(messages):
            decoded = msgspec.structs.replace(episode, messages=tuple(map(for_template, messages)))
            calling = [action_alone(decoded, turn) for turn in episode.turns if turn.calls]
            tools, messages, calling = self._loadable(episode.id, (tools, decoded.messages, calling))
        for name, objects in (("messages", messages), ("tools", tools), ("calling", calling)):
            self._lines[name].append(lines := json_lines(objects) if objects else b"")
            self._lengths[name].append(len(objects))
            self._waiting_bytes += len(lines)
        self._turns.append(episode.turns)
        self._rows.append(rows)
        self.ids.append(episode.id)
        if self._waiting_bytes >= batch_bytes():
            self.flush()

    def flush(self) -> None:
        """Call this after the last episode."""
        if self._turns:
            stream, batch = pa.BufferOutputStream(), self._batch()
            with pa.ipc.new_stream(stream, batch.schema) as writer:
                writer.write_batch(batch)
            written = stream.getvalue()
            self._batch_sizes.append(self._file.write(written))
            self.checksum = zlib.crc32(written, self.checksum)
            self._start_batch()

    def __len__(self) -> int:
        return len(self._batch_sizes)

    def __iter__(self) -> Iterator[pa.Table]:
        """The batches, with the episodes in the order of `ids`."""
        self._file.seek(0)
        return (pa.ipc.open_stream(self._file.read(size)).read_all() for size in self._batch_sizes)

    def _loadable(self, episode_id: str, value: Any) -> Any:
        """`datasets` reads the integers that MessagePack can hold, and floats if they are spelled for it."""
        try:
            if _MSGPACK_FLOAT not in msgspec.msgpack.encode(value):
                return value
        except OverflowError:
            self.past_64_bits.add(episode_id)
        return respelled(value)

    def _start_batch(self) -> None:
        self._lines: dict[str, list[bytes]] = defaultdict(list)
        self._lengths: dict[str, list[int]] = defaultdict(list)
        self._turns: list[Sequence[Turn]] = []
        self._rows: list[Sequence[Row]] = []
        self._waiting_bytes = 0

    def _batch(self) -> pa.RecordBatch:
        turns, turn_counts = _flat(self._turns)
        rows, row_counts = _flat(self._rows)
        calls, call_counts = _flat(_column(turns, "calls"))
        targets, target_counts = _flat(_column(rows, "targets"))
        places, starts = _integers(turns, "message"), _integers(turns, "start")
        steps = _integers(rows, "step")

        sizes = np.fromiter(map(len, self._lines["messages"]), np.int64)
        histories = (places - starts)[steps + np.repeat(offsets(turn_counts)[:-1], row_counts)]
        repeated = np.add.reduceat(histories, offsets(row_counts)[:-1])
        self.episode_bytes += int(sizes.sum())
        self.row_bytes += int((sizes * repeated // self._lengths["messages"]).sum())

        turn_fields = [
            array(places),
            lists(array(calls, pl.String), call_counts),
            array(_column(turns, "valid"), pl.Boolean),
            array(starts),
        ]
        by_turn = {
            "actions": array(_column(turns, "action"), pl.String),
            "turns": pa.StructArray.from_arrays(turn_fields, fields=list(TURN)),
        }
        by_row = {
            "steps": array(steps),
            "targets": lists(array(np.fromiter(targets, np.int32)), target_counts),
            "ends": array(_column(rows, "ends"), pl.Boolean),
        }
        texts = {name: json_texts(b"".join(lines)) for name, lines in self._lines.items()}
        return pa.RecordBatch.from_pydict(
            {name: lists(values, self._lengths[name]) for name, values in texts.items()}
            | {name: lists(values, turn_counts) for name, values in by_turn.items()}
            | {name: lists(values, row_counts) for name, values in by_row.items()}
        )


def _flat(groups: Sequence[Sequence[Any]]) -> tuple[list[Any], Counts]:
    return list(chain.from_iterable(groups)), np.fromiter(map(len, groups), np.int64)


def _column(records: list[Any], name: str) -> list[Any]:
    return list(map(attrgetter(name), records))


def _integers(records: list[Any], name: str) -> Counts:
    return np.fromiter(map(attrgetter(name), records), np.int64)
