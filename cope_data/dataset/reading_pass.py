"""The first pass of `build` and `export`: a table of all outcomes, and each success, cleaned of secrets."""

import zlib
from collections.abc import Callable

import polars as pl

from cope_data._util.progress import track
from cope_data.balance import outcomes
from cope_data.encoded import decoded
from cope_data.episode import Episode
from cope_data.forecast import Row, Targets
from cope_data.logs.sources import Source
from cope_data.redaction import Redactor, are_suspect, searchable

_BYTES_A_SEARCH = 1 << 21


def read_outcomes(
    source: Source, targets: Targets, redactor: Redactor, keep: Callable[[Episode, list[Row]], None]
) -> pl.DataFrame:
    """`keep` is handed each success that gives a row. Those get a `checksum` of their content."""
    waiting: list[tuple[Episode, list[Row]]] = []
    texts: list[bytes] = []
    checksums: dict[str, int] = {}
    size = 0

    def hand_over() -> None:
        for (episode, rows), is_suspect in zip(waiting, are_suspect(texts), strict=True):
            keep(redactor.content(decoded(episode)) if is_suspect else episode, rows)
        waiting.clear()
        texts.clear()

    def hold(episode: Episode, rows: list[Row]) -> None:
        nonlocal size
        waiting.append((episode, rows))
        texts.append(searchable(episode))
        checksums[episode.id] = zlib.crc32(texts[-1])
        size += len(texts[-1])
        if size >= _BYTES_A_SEARCH:
            hand_over()
            size = 0

    with source.scan() as episodes:
        table = outcomes.tabulate(
            track(episodes, "Reading episodes"), targets, count_actions=False, keep=hold
        )
    hand_over()
    return table.with_columns(checksum=pl.Series(map(checksums.get, table["episode_id"]), dtype=pl.Int64))
