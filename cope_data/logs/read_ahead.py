"""Reading a large log in blocks of lines, on other cores, ahead of the pass that takes them in order.

A block gives all its episodes, or none if anything is wrong in it. The pass then reads those lines itself,
so every error comes from one process, in the order of the file, whatever the number of cores.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cope_data._util.processes import ProcessPool
from cope_data.encoded import EncodedMessages, json_lines
from cope_data.episode import Episode
from cope_data.logs.chat import opens_with_greeting
from cope_data.logs.containers.json_text import Shortcut, line_records
from cope_data.logs.containers.opening import FileLog, LineBlock
from cope_data.logs.formats import Format
from cope_data.logs.record_reader import RecordReader

_STATEFUL_POSITIONS = 1 << 64  # after a lone "\r", `tell` packs its decoder's state above the offset
_decode = msgspec.msgpack.Decoder(list[tuple[Episode, bytes, int]]).decode


class EpisodeBlock(NamedTuple):
    episodes: list[Episode]
    """Their messages are `EncodedMessages`."""
    greeted: int


class _Sent(NamedTuple):
    block: LineBlock
    lines: int = 0
    greeted: int = 0
    episodes: bytes = b""


class ReadAhead:
    """Once started, it offers `json_records` an `EpisodeBlock` wherever one begins."""

    def __init__(self, is_enough: Callable[[list[Episode]], bool]) -> None:
        """`is_enough` may turn some episodes down, to see their records."""
        self._is_enough = is_enough
        self._blocks: Iterator[_Sent] = iter(())
        self._next: _Sent | None = None

    def start(self, workers: ProcessPool, log: FileLog, reader: RecordReader, log_format: Format) -> None:
        self._blocks = workers.map(partial(_read_block, log.origin, reader, log_format), log.blocks())
        self._next = _Sent(LineBlock(log.origin, 0, 0, 0))  # one that is passed, so as not to wait yet

    def __call__(self, tell: Callable[[], int]) -> Shortcut | None:
        if self._next is None or (position := tell()) >= _STATEFUL_POSITIONS:
            return None
        while self._next and self._next.block.start < position:
            self._next = next(self._blocks, None)
        if not (self._next and self._next.block.start == position and self._next.episodes):
            return None
        sent = _decode(self._next.episodes)
        episodes = [replace(each, messages=EncodedMessages(lines, count)) for each, lines, count in sent]
        if not self._is_enough(episodes):
            return None
        return Shortcut(EpisodeBlock(episodes, self._next.greeted), self._next.lines, self._next.block.stop)


def _read_block(origin: Path, reader: RecordReader, log_format: Format, block: LineBlock) -> _Sent:
    try:
        lines, sent, greeted = block.lines(), [], 0
        for line in lines:
            for record in line_records(origin, line):
                if not (isinstance(record.value, dict) and record.value):
                    return _Sent(block)
                episode = reader.read(record, log_format)
                greeted += opens_with_greeting(episode)
                messages = episode.messages
                sent.append((replace(episode, messages=()), json_lines(messages), len(messages)))
        return _Sent(block, len(lines), greeted, msgspec.msgpack.encode(sent))
    except Exception:  # whatever it is, the pass meets it again, and knows the place
        return _Sent(block)
