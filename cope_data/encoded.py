"""Messages that are still the JSON in which a worker sent them. Most callers only hash or copy them."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from cope_data.episode import Episode, Message

_encode_lines = msgspec.json.Encoder().encode_lines
_decoder = msgspec.json.Decoder()


class EncodedMessages(Sequence[Message]):
    """Stands in for an episode's tuple of messages, and decodes only those that are asked for."""

    __slots__ = ("_length", "lines")

    def __init__(self, lines: bytes, length: int) -> None:
        self.lines, self._length = lines, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return map(_decoder.decode, BytesIO(self.lines))

    def __getitem__(self, index: Any) -> Any:
        chosen = BytesIO(self.lines).readlines()[index]
        return tuple(map(_decoder.decode, chosen)) if isinstance(index, slice) else _decoder.decode(chosen)


def json_lines(messages: Sequence[Any]) -> bytes:
    return messages.lines if type(messages) is EncodedMessages else _encode_lines(messages)


def json_array(messages: Sequence[Any]) -> bytes:
    return b"[%b]" % json_lines(messages).replace(b"\n", b",")[:-1]


def only_text(messages: Sequence[Message]) -> bool:
    """True only if none has calls or numbers. Those that were read from a log have numbers in calls alone."""
    if type(messages) is EncodedMessages:
        return b'"tool_calls"' not in messages.lines
    return max(map(len, messages)) <= 2


def decoded(episode: Episode) -> Episode:
    """With its messages as a plain tuple."""
    if not isinstance(messages := cast(object, episode.messages), EncodedMessages):
        return episode
    return replace(episode, messages=tuple(_decoder.decode_lines(messages.lines)))
