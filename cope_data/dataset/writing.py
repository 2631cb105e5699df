"""The second pass of a build: kept episodes stream into the Parquet files of both configs."""

from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from cope_data._util import parquet
from cope_data._util.progress import track
from cope_data.dataset.columns import (
    EPISODES,
    LABELS,
    ROWS,
    Counts,
    array,
    bytes_in,
    cut_evenly,
    numbers,
    whole,
)
from cope_data.dataset.manifest import EPISODES_FOLDER, ROWS_FOLDER, Manifest
from cope_data.dataset.planning import in_order_read
from cope_data.dataset.rows import LARGEST_GROUP_BYTES, Expansion, episode_table
from cope_data.dataset.spill import Spill, batch_bytes

_ROW_GROUPS_A_SHARD = 64
_GROUPS_WAITING = 8
_PARQUET_OPTIONS = {
    "compression": "snappy",  # as `datasets` writes
    "use_dictionary": [*LABELS, "weight", "step"]
    + [f"{name}.list.element" for name in ("prompt", "completion", "actions", "tools")],
    # With room for every message of a row group, each is compressed once, however many prompts hold it.
    "dictionary_pagesize_limit": LARGEST_GROUP_BYTES,
    "write_statistics": ["weight", *LABELS, "step"],
}
_SCHEMAS = {ROWS_FOLDER: ROWS, EPISODES_FOLDER: EPISODES}


def write_shards(folder: Path, spill: Spill, kept: pl.DataFrame, manifest: Manifest) -> dict[str, Counts]:
    """Write each episode that `kept` lists once, and its rows `copies` times. Returns the rows' bytes."""
    row_bytes: dict[str, list[Counts]] = defaultdict(list)
    with ExitStack() as stack:
        writers = {
            (config, split): stack.enter_context(
                parquet.TableWriter(
                    partial(manifest.shard_path, folder / config, split),
                    _SCHEMAS[config],
                    _ROW_GROUPS_A_SHARD,
                    **_PARQUET_OPTIONS,
                )
            )
            for split in manifest.splits
            for config in manifest.config_folders
        }

        # Each file has a thread, in which Arrow writes free of the interpreter's lock while more is made.
        threads = {key: stack.enter_context(ThreadPoolExecutor(1)) for key in writers}
        writing: deque[Future[None]] = deque()

        def write(config: str, split: str, group: pa.Table) -> None:
            writing.append(threads[config, split].submit(writers[config, split].add_group, group))
            if len(writing) > _GROUPS_WAITING:
                writing.popleft().result()

        for split, spilled in _batches(spill, kept):
            write(EPISODES_FOLDER, split, episode_table(spilled))
            if ROWS_FOLDER not in manifest.config_folders:
                continue
            for drawn in _copies(spilled) if manifest.splits[split].resampled else [spilled]:
                expansion = Expansion(drawn, manifest.wording)
                row_bytes[split].append(expansion.row_bytes)
                for group in expansion.row_groups():
                    write(ROWS_FOLDER, split, group)
        for last in writing:
            last.result()
    return {split: np.concatenate(parts) for split, parts in row_bytes.items()}


def _batches(spill: Spill, kept: pl.DataFrame) -> Iterator[tuple[str, pa.Table]]:
    """Each split's episodes with their labels, a few megabytes at a time."""
    planned = in_order_read(kept.select("read_id", *LABELS, "weight", "split", "copies"), spill.ids)
    waiting: dict[str, list[pa.Table]] = defaultdict(list)
    start = 0
    for batch in track(spill, "Writing batches of rows", len(spill)):
        labels = planned.slice(start, len(batch)).with_row_index("place").drop_nulls("split")
        start += len(batch)
        for (split,), part in labels.partition_by("split", as_dict=True).items():
            table = batch.take(part["place"].to_arrow())
            for name in ("weight", "copies", *LABELS):
                table = table.append_column(name, part[name].to_arrow())
            waiting[split].append(table)
            if sum(table.nbytes for table in waiting[split]) >= batch_bytes() // 2:
                yield split, pa.concat_tables(waiting.pop(split))
    yield from ((split, pa.concat_tables(tables)) for split, tables in waiting.items())


def _copies(spilled: pa.Table) -> Iterator[pa.Table]:
    """Each episode as often as it was drawn, with a weight of 1, and again a few megabytes at a time."""
    places = np.repeat(np.arange(len(spilled)), numbers(whole(spilled["copies"])))
    sizes = bytes_in(whole(spilled["messages"])) + bytes_in(whole(spilled["tools"]))
    for start, stop in cut_evenly(sizes[places], 2 * batch_bytes()):
        drawn = spilled.drop_columns("weight").take(array(places[start:stop]))
        yield drawn.append_column("weight", array(np.ones(stop - start), pl.Float64))
