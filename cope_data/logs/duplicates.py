"""Which episodes have been seen before: the same content under the same id, and nothing else.

An episode that has no id is named `LOG-N`, after its log's digest and its place there. A log that grows
gets another digest, so it is known by its episodes instead, and its new ones are named `FIRST.GROWN-N`.
A stored log is also known where it has moved: joined to others, or in another order under its own name.
An episode whose id is taken by another is named `ID~DIGEST`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from operator import eq
from typing import NamedTuple, Self

from msgspec.structs import replace

from cope_data._util.hashing import digest
from cope_data.encoded import decoded, json_lines
from cope_data.episode import UNKNOWN_KIND, Episode
from cope_data.logs.containers.opening import Log
from cope_data.logs.kinds import kind_key

_PLACE = re.compile(r"(?P<first>[0-9a-f]{16})(?:\.(?P<grown>[0-9a-f]{16}))?-(?P<number>\d{1,12})")
_SUFFIX = re.compile(r"~[0-9a-f]{16}\Z")
_NO_MESSAGES = hash(b"")


class _Content(NamedTuple):
    """What tells two episodes apart. A label that is not known is None: a flag may supply it later."""

    messages: int
    status: str
    training_step: int
    repeat: int
    env: str | None
    task_id: str | None
    policy: str | None
    kind: str | None
    success: bool | None
    score: float | None

    @classmethod
    def of(cls, episode: Episode) -> Self:
        return cls(
            hash(json_lines(episode.messages)),
            episode.status,
            episode.training_step,
            episode.repeat,
            episode.env or None,
            episode.task_id,
            episode.policy or None,
            None if episode.kind == UNKNOWN_KIND else kind_key(episode.kind),
            episode.success,
            episode.score,
        )

    @property
    def counts(self) -> bool:
        return self.status != "error" and self.success is not None


class Ledger:
    """The episodes seen so far, less their messages."""

    def __init__(self) -> None:
        self.flags_changed = False
        """Whether logs that were seen are being read under other flags, which may relabel their episodes."""
        self._seen: dict[str, _Content] = {}
        self._ids: dict[str, str] = {}  # where the id that was given is not the key
        self._first_version: dict[str, str] = {}  # of each log, by its digest
        self._lengths: dict[str, int] = {}
        self._by_opening: dict[int, list[str]] = defaultdict(list)
        self._named_again: set[str] = set()
        self._stored: dict[str, list[_Content]] = defaultdict(list)  # each log's episodes that had no id

    def admit(self, episode: Episode, *, named_again: bool = False) -> Episode | None:
        """The episode under an id that no other has, or None for a duplicate.

        One that brings the outcome which an earlier lacked takes its id, and so replaces it in a store.
        `named_again` says that it was imported from a source of the same name as one now being read.
        """
        return self._admit(episode, named_again=named_again, same_record=False)

    def admit_log(
        self, source: Log, episodes: Iterable[Episode], again: Iterable[Episode]
    ) -> Iterator[Episode | None]:
        """As `admit`, for a log's episodes. They are read `again` only if it may hold an earlier log."""
        contents = cache(
            lambda: {int(p["number"]): _Content.of(e) for e in again if (p := _PLACE.fullmatch(e.id))}
        )
        moved: set[int] | None = None
        for episode in episodes:
            place = _PLACE.fullmatch(episode.id)
            if not (place and (log := place["first"]) == source.digest):
                yield self.admit(episode)
                continue
            if log not in self._first_version:
                self._first_version[log] = self._other_version(episode, contents) or log
            self._named_again.discard(first := self._first_version[log])
            if self._stored and episode.messages and f"{first}-{place['number']}" not in self._seen:
                moved = self._moved(contents(), first) if moved is None else moved
                if int(place["number"]) in moved:
                    yield None
                    continue
            named = episode if first == log else replace(episode, id=f"{first}.{episode.id}")
            yield self._admit(named, named_again=False, same_record=True)

    def _admit(self, episode: Episode, *, named_again: bool, same_record: bool) -> Episode | None:
        content = _Content.of(episode)
        key, given = _SUFFIX.sub("", episode.id), episode.id
        if place := _PLACE.fullmatch(key):
            key = f"{place['first']}-{place['number']}"
            self._note_log(place, content, named_again)
            if not same_record and key not in self._seen:
                self._stored[place["first"]].append(content)
        earlier = self._seen.get(key)
        if earlier and not (same_record or self._is_same(earlier, content)):
            key = given = f"{key}~{digest(decoded(episode).messages, content[1:])}"
            earlier = self._seen.get(key)
        if earlier:
            if earlier.counts or not (content.counts or earlier.status == "error" != content.status):
                return None
            given = self._ids.get(key, key)
        self._seen[key] = content
        if given != key:
            self._ids[key] = given
        return episode if given == episode.id else replace(episode, id=given)

    def _is_same(self, one: _Content, other: _Content) -> bool:
        if "error" in (one.status, other.status):  # it is the same episode as its next try
            return one.task_id == other.task_id
        if self.flags_changed and one.messages == other.messages != _NO_MESSAGES:
            return True
        return all(a == b or a is None or b is None for a, b in zip(one, other, strict=True))

    def _note_log(self, place: re.Match[str], content: _Content, named_again: bool) -> None:
        first = self._first_version[place["grown"] or place["first"]] = place["first"]
        if first not in self._lengths:
            self._by_opening[content.messages].append(first)
            if named_again:
                self._named_again.add(first)
        self._lengths[first] = max(self._lengths.get(first, 0), int(place["number"]) + 1)

    def _other_version(self, opening: Episode, read: Callable[[], dict[int, _Content]]) -> str | None:
        """The longest log seen that has the same episode as this one in every place that both have."""
        # Bare outcomes agree by chance, and so do whole runs of a greedy policy. For those the name decides.
        logs = self._by_opening.get(_Content.of(opening).messages, [])
        logs = logs if opening.messages else [log for log in logs if log in self._named_again]
        if not logs or len(contents := read()) < 2:
            return None
        length = max(contents) + 1
        versions = (
            log
            for log in logs
            if (self._lengths[log] != length or log in self._named_again)
            and all(self._is_same(self._seen.get(f"{log}-{n}", ours), ours) for n, ours in contents.items())
        )
        return max(versions, key=self._lengths.__getitem__, default=None)

    def _moved(self, contents: dict[int, _Content], own: str) -> set[int]:
        """The places in a log at which other stored logs stand whole. A mere overlap may be another run."""
        if len(contents) < 2:
            return set()
        free: dict[_Content, list[int]] = defaultdict(list)
        for number, content in contents.items():
            if f"{own}-{number}" not in self._seen:
                free[content].append(number)
        logs = {log for content in free for log in self._by_opening.get(content.messages, ()) if log != own}
        moved: set[int] = set()
        for log in sorted(logs & self._stored.keys(), key=lambda log: (-len(self._stored[log]), log)):
            stored = self._stored[log]
            if log in self._named_again:
                places = [n for content, times in Counter(stored).items() for n in free[content][:times]]
            else:
                runs = (range(start, start + len(stored)) for start in free[stored[0]])
                found = (run for run in runs if all(map(eq, map(contents.get, run), stored)))
                places = list(next(found, ())) if len(stored) < len(contents) else []
            if len(places) == len(stored) and moved.isdisjoint(places):
                moved.update(places)
                for content in set(stored):
                    free[content] = [number for number in free[content] if number not in moved]
        return moved
