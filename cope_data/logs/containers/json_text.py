"""JSON text as a stream, holding little more than one value at a time.

Python's `json` writes NaN and halves of emoji, which streaming libraries refuse or alter, and none of them
can go on past a broken record. So each value goes through `json` itself.
"""

import json
import re
from collections.abc import Callable, Iterator
from io import StringIO
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import msgspec

from cope_data.logs.containers.limits import MAX_RECORD_MB, MAX_RECORD_VALUES, count_values
from cope_data.logs.records import TOO_DEEP, Broken, Record

_CHUNK = 1 << 20
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_SPACE = re.compile(r"\s*")
# Joining files leaves byte-order marks between records, and editing them leaves commas.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder()
_decode_object = msgspec.json.Decoder(dict).decode


class BrokenJsonError(ValueError):
    def __init__(self, cause: str, place: str | None = None) -> None:
        """Without a place, the fault is the whole value's."""
        super().__init__(cause)
        self.place = place


class _TooLargeError(BrokenJsonError):
    pass


class Shortcut(NamedTuple):
    """So many lines, up to the byte `stop`, have been read elsewhere. One value stands for their records."""

    value: Any
    lines: int
    stop: int


FindShortcut = Callable[[Callable[[], int]], Shortcut | None]
"""Is asked between records, and given the file's `tell`."""


def json_records(path: Path, file: TextIO, find_shortcut: FindShortcut | None = None) -> Iterator[Record]:
    """A log's records: lines, the items of an array, or objects one after another."""
    number = 1
    while line := file.readline(_CHUNK):
        try:
            value = _decode_object(line)
        except (ValueError, RecursionError):  # not one whole object, so it takes the slower way
            scanner = _Scanner(file, line, number)
            yield from scanner.records(path)
            number = scanner.line
        else:
            yield Record(path, f"line {number}", value)
            number += line[-1] == "\n"
        while find_shortcut and (shortcut := find_shortcut(file.tell)):
            number += shortcut.lines
            file.seek(shortcut.stop)
            yield Record(path, f"line {number - 1}", shortcut.value)


def line_records(path: Path, line: bytes) -> list[Record]:
    """What `json_records` gives for a line that stands alone, less their places."""
    try:
        return [Record(path, "", _decode_object(line))]
    except (ValueError, RecursionError):
        return list(json_records(path, StringIO(line.decode())))


def json_entries(file: TextIO, brackets: Literal["[]", "{}"]) -> Iterator[tuple[Any, Any]]:
    """The entries of the one array or object that fills a file, each with its number or its key."""
    scanner = _Scanner(file)
    scanner.expect(brackets[0])
    number = 0
    while scanner.peek() != brackets[1]:
        if number:
            scanner.expect(",")
        key = number = number + 1
        if brackets == "{}":
            key = scanner.value()
            scanner.expect(":")
        yield key, scanner.value()
    scanner.expect(brackets[1])
    scanner.expect("")


def whole_characters(value: Any) -> Any:
    """Half an emoji, left where a reply was cut, is legal JSON but no text. It becomes U+FFFD."""
    halves = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
    return json.loads(halves.decode("utf-16", "replace"))


class _Scanner:
    """A place in a file, and the text that has been read ahead of it."""

    def __init__(self, file: TextIO, text: str = "", line: int = 1) -> None:
        self.line = line
        self._file, self._text = file, text
        self._at = self._column = 0
        self._items: int | None = None  # how many records the open array has given
        self._refused = bytearray()  # all that was read of a value that is too large

    def records(self, path: Path) -> Iterator[Record]:
        """Read on until the text in hand ends between records."""
        while mark := self.peek(_BETWEEN_RECORDS, read_on=self._items is not None):
            if mark == ("[" if self._items is None else "]"):
                self._items = 0 if self._items is None else None
                self._advance(self._at + 1)
                continue
            place = f"line {self.line}"
            if self._items is not None:
                self._items += 1
                place = f"item {self._items} ({place})"
            try:
                value, end = self._decode()
                if _SURROGATE_ESCAPE.search(self._text, self._at, end):
                    value = whole_characters(value)
                self._advance(end)
            except _TooLargeError as error:  # said before the search for its end, which may be far away
                yield Record(path, place, Broken(str(error)))
                if not (cost := self._move_on()):
                    continue
                value = Broken(cost)
            except BrokenJsonError as error:
                place = error.place or place
                value = Broken("; ".join(filter(None, [str(error), self._move_on()])))
            yield Record(path, place, value)
        if self._items is not None:
            cause = f"the file ends before its array does, after {self._items:,} items"
            yield Record(path, f"line {self.line}", Broken(cause))

    def peek(self, gap: re.Pattern[str] = _SPACE, *, read_on: bool = True) -> str:
        """Move over a gap, and return the next character, or "" at the end."""
        while True:
            skipped = gap.match(self._text, self._at)
            assert skipped
            self._advance(skipped.end())
            if self._at < len(self._text) or not (read_on and self._read_more()):
                return self._text[self._at : self._at + 1]

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            texts = mark, self._text[self._at : self._at + 30]
            wanted, found = (repr(text) if text else "the end of the file" for text in texts)
            raise BrokenJsonError(f"expected {wanted}, found {found}", self._place(self._at))
        self._advance(self._at + len(mark))

    def value(self) -> Any:
        self.peek()
        value, end = self._decode()
        self._advance(end)
        return value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                fault, at = error.msg.removesuffix(" at").removesuffix(" starting"), error.pos
            except RecursionError:
                raise BrokenJsonError(TOO_DEEP) from None
            except ValueError:
                raise BrokenJsonError("it holds a number with too many digits") from None
            cut_short = "Unterminated" in fault or len(self._text) - at <= _LONGEST_TOKEN
            if not (cut_short and self._read_rest_of_value()):
                raise self._broken(fault, at)

    def _read_rest_of_value(self) -> bool:
        """Whether there was more. A large value is measured first, as parsing takes many times its size."""
        if len(self._text) - self._at < _CHUNK:
            return self._read_more()
        # As UTF-8, since one emoji makes Python keep four bytes for every character of a text.
        held = bytearray(self._text[self._at :], "utf-8", "surrogatepass")
        had = len(held)
        try:
            self._read_to_end(held)
        except _TooLargeError:
            self._refused = held
            raise
        if len(held) > had:
            self._text, self._at = held.decode("utf-8", "surrogatepass"), 0
        return len(held) > had

    def _read_to_end(self, held: bytearray) -> None:
        """Double what is held of a value until that is all of it."""
        values, limit = count_values(held), MAX_RECORD_MB << 20
        while len(held) <= limit:
            goal = min(2 * len(held), limit + 1)
            while len(held) < goal and (more := self._file.read(_CHUNK) + self._file.readline(_CHUNK)):
                held += (block := more.encode("utf-8", "surrogatepass"))
                if (values := values + count_values(block)) > MAX_RECORD_VALUES:
                    raise _TooLargeError(
                        f"the record holds more than the limit of {MAX_RECORD_VALUES:,} values"
                    )
            if len(held) < goal or not _is_cut_short(held):
                return
        raise _TooLargeError(f"the record is longer than the limit of {MAX_RECORD_MB} MB")

    def _broken(self, fault: str, at: int) -> BrokenJsonError:
        if at == len(self._text):
            at = max(self._at, len(self._text.rstrip()))
        began = f" in the record that starts on line {self.line}" if "\n" in self._text[self._at : at] else ""
        return BrokenJsonError(f"broken JSON ({fault}){began}", self._place(at))

    def _move_on(self) -> str | None:
        """Go to the next line that opens an object as deeply indented, and say what else that loses."""
        if self._refused:
            self._text, self._at = self._refused.decode("utf-8", "surrogatepass"), 0
            self._refused.clear()
        first = self.line
        is_object = self._text[self._at] == "{"
        opening = " " * (0 if self._items is None else min(self._column, 64)) + "{" if is_object else ""
        resume = re.compile("\n" + opening.replace(" ", "[ \t]"))
        while not (found := resume.search(self._text, self._at)):
            self._advance(max(self._at, len(self._text) - len(opening) - 1))
            if not self._read_more():
                self._advance(len(self._text))
                break
        if found:
            self._advance(found.start() + 1)
        if not found and self._items is not None:
            self._items = None
            return "nothing after it can be read"
        last = self.line - (self._column == 0)
        return f"lines {first} to {last} cannot be read" if last > first else None

    def _place(self, at: int) -> str:
        line, column = self._position(at)
        return f"line {line}, column {column + 1}"

    def _position(self, at: int) -> tuple[int, int]:
        if lines := self._text.count("\n", self._at, at):
            return self.line + lines, at - self._text.rindex("\n", self._at, at) - 1
        return self.line, self._column + at - self._at

    def _advance(self, to: int) -> None:
        self.line, self._column = self._position(to)
        self._at = to

    def _read_more(self) -> bool:
        """Stop at a line's end where one is near."""
        held = len(self._text) - self._at
        if more := self._file.read(min(_CHUNK, max(3 * held, _CHUNK >> 4))) + self._file.readline(_CHUNK):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _is_cut_short(text: bytearray) -> bool:
    """Found without building any of the value."""
    for word in (b"NaN", b"Infinity"):  # msgspec would stop there
        if word in text:
            text = text.replace(word, b"0")
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error)
    return False
