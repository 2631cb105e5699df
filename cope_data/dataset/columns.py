"""The columns of both configs, and quick ways to make Arrow arrays of them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

Counts = NDArray[np.int64]

LABELS = ("episode_id", "group_id", "task_id", "env", "kind")
# `datasets` opens these as lists of `Json`, so each message and schema keeps exactly its own fields.
_JSON_LIST = pa.list_(pa.json_())
_SHARED = {"actions": pa.list_(pa.string()), "weight": pa.float64(), **dict.fromkeys(LABELS, pa.string())}
TURN = pa.struct(
    {"message": pa.int32(), "calls": pa.list_(pa.string()), "valid": pa.bool_(), "start": pa.int32()}
)
ROWS = pa.schema(
    {"prompt": _JSON_LIST, "completion": _JSON_LIST, **_SHARED, "step": pa.int32(), "tools": _JSON_LIST}
)
# Most of a row is in the row before it too. As indices, that is neither copied nor hashed again.
_REPEATED = pa.list_(pa.dictionary(pa.int32(), pa.string()))
ROWS_AS_WRITTEN = pa.schema(
    [field.with_type(_REPEATED) if field.name in ("prompt", "tools") else field for field in ROWS]
)
EPISODES = pa.schema(
    {
        "messages": _JSON_LIST,
        **_SHARED,
        "steps": pa.list_(pa.int32()),
        "turns": pa.list_(TURN),
        "tools": _JSON_LIST,
        "copies": pa.int32(),
    }
)


def array(values: Any, dtype: type[pl.DataType] = pl.Int32) -> pa.Array:
    """Not by `pa.array`, which imports pandas: that takes longer than a small build."""
    if dtype is pl.Int32:
        buffer = pa.py_buffer(np.ascontiguousarray(values, np.int32))
        return pa.Array.from_buffers(pa.int32(), len(values), [None, buffer])
    column = pl.Series(values, dtype=dtype).to_arrow()
    return column.cast(pa.string()) if dtype is pl.String else column


def json_texts(lines: bytes) -> pa.Array:
    """JSON Lines as strings, without a Python object for each."""
    breaks = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    ends = array(np.concatenate([[0], breaks - np.arange(len(breaks))]))
    buffers = [None, ends.buffers()[1], pa.py_buffer(lines.replace(b"\n", b""))]
    return pa.Array.from_buffers(pa.string(), len(breaks), buffers)


def lists(values: pa.Array, lengths: Sequence[int] | Counts) -> pa.Array:
    return pa.ListArray.from_arrays(array(offsets(lengths)), values)


def offsets(lengths: Sequence[int] | Counts) -> Counts:
    """Where each list starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)])


def cut_evenly(sizes: Counts, most: int) -> Iterator[tuple[int, int]]:
    """The start and stop of runs of about equal size: `most` at the most, give or take an entry."""
    ends = np.cumsum(sizes)
    total = sizes.sum()
    cuts = np.searchsorted(ends, np.linspace(0, total, -(-total // most) + 1), side="right")
    return pairwise(sorted(set(cuts.tolist())))


def byte_offsets(texts: pa.Array) -> Counts:
    return np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1).astype(np.int64)


def bytes_in(text_lists: pa.Array) -> Counts:
    return np.diff(byte_offsets(text_lists.values)[numbers(text_lists.offsets)])


def whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def numbers(column: pa.Array) -> Counts:
    return np.from_dlpack(column).astype(np.int64)
