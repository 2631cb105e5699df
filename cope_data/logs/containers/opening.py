"""What holds records: a file of JSON, CSV or Parquet, gzipped or not, Inspect's zip, or a table in memory."""

import gzip
import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO, cast
from zipfile import BadZipFile

import msgspec

from cope_data._util.errors import InputError
from cope_data.logs.containers.csv_text import csv_records, find_header
from cope_data.logs.containers.json_text import FindShortcut, json_records, whole_characters
from cope_data.logs.containers.limits import limited
from cope_data.logs.records import TOO_DEEP, Broken, NotALogError, Record, without_nulls

_HEAD_BYTES = 1 << 16
_LONGEST_TEXT = 16 << 20
# `[INFO]` opens no array. JSON Lines may open with a banner, or with the tail of a line.
_JSON = re.compile(r'[\s\ufeff]*+(?:\{(?![%#])|\[\s*(?:[\[\]{]|\Z)|.*\n\s*\{"|\Z)')
_DAMAGE = (EOFError, OSError, UnicodeError, zlib.error, BadZipFile)
_JSON_LINE = re.compile(rb'(?:\xef\xbb\xbf)?\{ *".*\}\s*')
_BLOCK_BYTES = 1 << 19


class LineBlock(NamedTuple):
    """Whole lines of a file."""

    path: Path
    inode: int
    start: int
    stop: int

    def lines(self) -> list[bytes]:
        with self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_ino != self.inode:
                raise OSError(f"{self.path} was replaced")
            file.seek(self.start)
            text = file.read(self.stop - self.start)
        return text.splitlines() if b"\r" in text else io.BytesIO(text).readlines()  # the same, but quicker


@dataclass(frozen=True)
class FileLog:
    origin: Path
    columns: Collection[str] = ()
    """A CSV file is known by a header with one of these."""

    @cached_property
    def digest(self) -> str:
        """Of the content, so a file and its gzip have the same. Refuses a gzip that unpacks too far."""
        digest = hashlib.sha256()
        with self._open() as (packed, file), suppress(*_DAMAGE):  # reading the records reports that
            blocks = iter(lambda: cast(io.BufferedIOBase, file).read1(1 << 20), b"")
            for block in blocks if file is packed else limited(self.origin, blocks, packed.tell):
                digest.update(block)
        return digest.hexdigest()[:16]

    def records(self, find_shortcut: FindShortcut | None = None) -> Iterator[Record]:
        record = None
        with self._open() as (packed, file):
            try:
                records = self._records(file, find_shortcut)
                if file is not packed:
                    _ = self.digest
                for record in records:
                    yield record
            except _DAMAGE as error:
                place = f"after {record.place}" if record else "at its start"
                yield Record(self.origin, place, Broken(f"the file is damaged or cut short ({error})"))

    def blocks(self) -> Iterator[LineBlock]:
        """Of uncompressed UTF-8 JSON Lines: all but the first line and the last few, up to any huge one."""
        with self._open() as (file, _):
            if not _JSON_LINE.fullmatch(file.readline(_LONGEST_TEXT)):
                return
            inode, start = os.fstat(file.fileno()).st_ino, file.tell()
            while file.seek(start + _BLOCK_BYTES) and file.readline(_LONGEST_TEXT).endswith(b"\n"):
                yield LineBlock(self.origin.absolute(), inode, start, start := file.tell())

    def text(self) -> str:
        """Of a small file."""
        with self._open() as (_, file):
            content = file.read(_LONGEST_TEXT + 1)
        if len(content) > _LONGEST_TEXT:
            raise InputError(f"{self.origin} is over the limit of {_LONGEST_TEXT >> 20} MB for such a file.")
        return content.decode(json.detect_encoding(content))

    @contextmanager
    def _open(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """The file as it is on disk, and its content."""
        try:
            packed = self.origin.open("rb")
        except OSError as error:
            raise InputError(f"{self.origin} cannot be opened: {error.strerror}.") from error
        with packed:
            is_gzip = packed.peek().startswith(b"\x1f\x8b")
            yield packed, cast(BinaryIO, gzip.GzipFile(fileobj=packed)) if is_gzip else packed

    def _records(self, file: BinaryIO, find_shortcut: FindShortcut | None) -> Iterator[Record]:
        head = cast(io.BufferedIOBase, file).read1(_HEAD_BYTES)
        file.seek(0)
        if (is_parquet := head.startswith(b"PAR1")) or head.startswith(b"PK\x03\x04"):
            return self._through_arrow(file, is_parquet)
        text = io.TextIOWrapper(file, json.detect_encoding(head))
        opening = re.sub(r"\r\n?", "\n", head.decode(text.encoding, "ignore"))
        if _JSON.match(opening):
            return self._placing_bad_bytes(json_records(self.origin, text, find_shortcut), text)
        if header := find_header(opening, self.columns):
            return self._placing_bad_bytes(csv_records(self.origin, text, header), text)
        named = " or ".join(f"`{column}`" for column in self.columns)
        raise NotALogError(
            f"{self.origin} is not a log that CoPE reads: it is neither JSON, JSON Lines nor Parquet, "
            f"and no CSV with a column {named}."
        )

    def _through_arrow(self, file: BinaryIO, is_parquet: bool) -> Iterator[Record]:
        from pyarrow import ArrowException  # it would double the time that a worker takes to start

        from cope_data.logs.containers.inspect_zip import inspect_records
        from cope_data.logs.containers.tables import parquet_records

        try:
            yield from (parquet_records if is_parquet else inspect_records)(self.origin, file)
        except ArrowException as error:
            raise OSError(error) from error

    def _placing_bad_bytes(self, records: Iterable[Record], text: TextIO) -> Iterator[Record]:
        try:
            yield from records
        except UnicodeDecodeError as error:
            if error.reason in ("unexpected end of data", "truncated data"):
                raise  # a last line that was cut inside a character
            file = text.buffer
            offset = file.tell() - len(error.object) + error.start
            file.seek(0)
            line = next(n for n, end in enumerate(accumulate(map(len, file)), 1) if end > offset)
            before = error.object[: error.start][-10:].decode(error.encoding, "ignore")
            raise InputError(
                f"{self.origin}, line {line}: the bytes after {before!r} are not {error.encoding.upper()} "
                "text. Save the file as UTF-8."
            ) from None


@dataclass(frozen=True)
class MemoryLog:
    origin: Path
    """Only a name, for messages."""
    records: Callable[[], Iterator[Record]]

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for record in self.records():
            digest.update(msgspec.json.encode(record.value))
        return digest.hexdigest()[:16]


Log = FileLog | MemoryLog


def table_log(table: object) -> MemoryLog | None:
    """The rows of a polars or pandas frame, an Arrow table or a `datasets.Dataset`. Otherwise None."""
    import pyarrow as pa

    from cope_data.logs.containers.tables import ROWS_A_BATCH, table_records

    rows: Any = table
    origin = Path(f"the {type(table).__name__}")
    if hasattr(rows, "iter_slices"):
        return MemoryLog(
            origin, lambda: table_records(origin, (s.to_arrow() for s in rows.iter_slices(ROWS_A_BATCH)))
        )
    if hasattr(rows, "with_format") and hasattr(rows, "iter"):
        # As Arrow, because the JSON decoder of `datasets` makes 0.30000000000000004 of 0.3.
        return MemoryLog(origin, lambda: table_records(origin, rows.with_format("arrow").iter(ROWS_A_BATCH)))
    if isinstance(rows, pa.Table):
        return MemoryLog(origin, lambda: table_records(origin, rows.to_batches(ROWS_A_BATCH)))
    if hasattr(rows, "itertuples"):
        return MemoryLog(origin, lambda: _dict_records(origin, "row", _pandas_rows(rows)))
    return None


def dicts_log(rows: Sequence[Mapping[str, Any]], origin: Path = Path("the list")) -> MemoryLog:
    return MemoryLog(origin, lambda: _dict_records(origin, "item", rows))


def _dict_records(origin: Path, noun: str, rows: Iterable[Mapping[str, Any]]) -> Iterator[Record]:
    return (Record(origin, f"{noun} {number}", _as_json(row)) for number, row in enumerate(rows, 1))


def _pandas_rows(frame: Any) -> Any:
    """Not through Arrow, which refuses a column of mixed shapes."""
    frame = frame.reset_index() if set(frame.index.names) - {None, *frame.columns} else frame
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _as_json(row: Mapping[str, Any]) -> Any:
    """A copy that holds only what a file could."""
    try:
        value = msgspec.to_builtins(dict(row), str_keys=True, enc_hook=_from_numpy)
        try:
            return msgspec.json.decode(msgspec.json.encode(value))
        except UnicodeEncodeError:
            return whole_characters(value)
    except (TypeError, ValueError) as error:
        return Broken(str(error))
    except RecursionError:
        return Broken(TOO_DEEP)


def _from_numpy(value: Any) -> Any:
    """An array of dicts is what pandas makes of Arrow's structs, which have each other's fields as nulls."""
    return without_nulls(value.tolist()) if hasattr(value, "tolist") else str(value)
