"""Opening Parquet files, and streaming rows into them in bounded memory."""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from cope_data._util.errors import InputError

# Sized by bytes, not rows: a history may be 100 bytes or 100 kB, and the Hub's viewer reads whole groups.
ROW_GROUP_BYTES = 16 << 20
BYTES_OF_SMALL_COLUMNS = 256


@contextmanager
def opened(path: Path, **options: Any) -> Iterator[pq.ParquetFile]:
    """A file whose damage, wherever reading meets it, is an error that names it."""
    try:
        with pq.ParquetFile(path, **options) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


class TableWriter:
    """Writes rows to `path_of(0)`, then to `path_of(1)` after `groups_a_file` row groups, and so on.

    `options` go to Arrow's `ParquetWriter`.
    """

    def __init__(
        self,
        path_of: Callable[[int], Path],
        schema: pa.Schema,
        groups_a_file: int | None = None,
        **options: Any,
    ) -> None:
        self.rows = 0
        self._path_of = path_of
        self._schema = schema
        self._groups_a_file = groups_a_file
        self._options = {"compression": "zstd", "write_page_index": True} | options
        self._pending: list[dict[str, Any]] = []
        self._pending_bytes = 0
        self._groups = 0
        self._file: pq.ParquetWriter | None = None

    def add(self, row: dict[str, Any], size: int) -> None:
        """Add a row whose large columns hold `size` bytes."""
        self._pending.append(row)
        self._pending_bytes += size + BYTES_OF_SMALL_COLUMNS
        if self._pending_bytes >= ROW_GROUP_BYTES:
            self._write_pending()

    def add_group(self, table: pa.Table) -> None:
        """Write a whole row group. Its text may be dictionary-encoded, and reads back as the schema says."""
        number, within = divmod(self._groups, self._groups_a_file or self._groups + 1)
        if self._file is None or within == 0:
            self._close_file()
            path = self._path_of(number)
            path.parent.mkdir(exist_ok=True)
            self._file = pq.ParquetWriter(path, table.schema, store_schema=False, **self._options)
            as_read = {b"ARROW:schema": base64.b64encode(self._schema.serialize())}
            self._file.add_key_value_metadata((self._schema.metadata or {}) | as_read)
        self._file.write_table(table)
        self._groups += 1
        self.rows += table.num_rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if self._pending and error_type is None:
                self._write_pending()
        finally:
            self._close_file()

    def _write_pending(self) -> None:
        import polars as pl  # Arrow's own conversion imports pandas, which takes 0.4 s

        columns = {name: [row[name] for row in self._pending] for name in self._schema.names}
        self.add_group(pl.DataFrame(columns, pl.Schema(self._schema)).to_arrow().cast(self._schema))
        self._pending, self._pending_bytes = [], 0

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
