"""Replacing the secrets in episodes that are about to be shared, and saying how many there were and where."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import polars as pl
from msgspec.structs import replace

from cope_data._util.errors import first_few, plural
from cope_data._util.secrets import HIDDEN, SUSPECT, SUSPECT_FORMS, find_secrets, redact
from cope_data.encoded import json_array
from cope_data.episode import Episode

T = TypeVar("T")

_LABELS = ("id", "env", "task_id", "kind", "policy", "error")
_SHORTEST_REPEATED = 16  # a shorter one may be a common word, as in postgres://postgres:postgres@db


class Redactor:
    """Replaces sure matches, and counts them. With `keep`, it only counts."""

    def __init__(self, *, keep: bool = False) -> None:
        self.sorts: Counter[str] = Counter()
        """How many of each sort were found, such as `API key`."""
        self._places: dict[str, None] = {}
        self._keep = keep

    def episode(self, episode: Episode) -> Episode:
        """The episode with clean content and labels."""
        labels = self.value({name: getattr(episode, name) for name in _LABELS}, "an episode's labels")
        return replace(self.content(episode), **labels)

    def content(self, episode: Episode) -> Episode:
        """With clean messages, tool schemas and actions. Its labels still tell it from other episodes."""
        found = [
            self._count(message, f"message {n} of {episode.id}") for n, message in enumerate(episode.messages)
        ]
        found.append(self._count(episode.tools, f"the tools of {episode.id}"))
        secrets = set().union(*found)
        # An action is mostly a copy of its message, which has been counted.
        actions = [turn.action for turn in episode.turns]
        secrets |= self._count(
            [_without(secrets, action) for action in actions], f"the actions of {episode.id}"
        )
        if self._keep or not secrets:
            return episode
        # A token that is known by its header also stands bare in the result of the call that got it.
        repeated = {secret for secret in secrets if len(secret) >= _SHORTEST_REPEATED}
        messages, tools, actions = _without(repeated, (episode.messages, episode.tools, actions))
        turns = [replace(turn, action=action) for turn, action in zip(episode.turns, actions, strict=True)]
        return replace(episode, messages=messages, tools=tools, turns=tuple(turns))

    def value(self, value: T, where: str) -> T:
        """Any text or JSON value."""
        return _without(set(), value) if self._count(value, where) and not self._keep else value

    def column(self, texts: pl.Series, where: str) -> pl.Series:
        suspects = texts.filter(texts.str.contains(SUSPECT)).unique(maintain_order=True).to_list()
        return texts.replace(suspects, self.value(suspects, where)) if suspects else texts

    def findings(self) -> str:
        """'2 secrets (1 API key, 1 URL password), in message 3 of …'."""
        sorts = ", ".join(plural(number, sort) for sort, number in self.sorts.most_common())
        return f"{plural(self.sorts.total(), 'secret')} ({sorts}), in {redact(first_few(self._places))[0]}"

    def warnings(self) -> list[str]:
        if not self.sorts:
            return []
        if self._keep:
            return [f"Kept {self.findings()}."]
        return [f"Replaced {self.findings()}, with {HIDDEN}. --keep-secrets leaves them."]

    def _count(self, value: Any, where: str) -> set[str]:
        found = [match for text in _texts(value) for match in find_secrets(text)]
        if found:
            self.sorts.update(sort for sort, _ in found)
            self._places[where] = None
        return {secret for _, secret in found}


def searchable(episode: Episode) -> bytes:
    """All that `Redactor.content` looks at, for `are_suspect`."""
    messages = msgspec.Raw(json_array(episode.messages))
    return msgspec.json.encode((messages, episode.tools, [turn.action for turn in episode.turns]))


def are_suspect(texts: Sequence[bytes]) -> list[bool]:
    """Whether each may hold a secret. Over many texts at once, this is a hundred times as fast as looking."""
    matches = pl.any_horizontal(pl.first().str.contains(form) for form in SUSPECT_FORMS)
    return pl.Series(texts, dtype=pl.Binary).cast(pl.String).to_frame().select(matches).to_series().to_list()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts(item)


def _without(secrets: set[str], value: T) -> T:
    """The value less its sure matches, and less these secrets wherever they stand."""
    known = "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))

    def clean(part: Any) -> Any:
        if isinstance(part, str):
            return re.sub(known, HIDDEN, redact(part)[0]) if known else redact(part)[0]
        if isinstance(part, dict):
            return dict(map(clean, part.items()))
        return type(part)(map(clean, part)) if isinstance(part, list | tuple) else part

    cleaned: T = clean(value)
    return cleaned
