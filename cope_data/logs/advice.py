"""Flags that would help with a log. None is suggested unless it works on the log's first records."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from cope_data.episode import Episode
from cope_data.logs.records import Fields, field_name, is_blank, unpacked

Trial = Callable[..., list[Episode]]
"""Reads the first records with these settings changed. It gives no episode if they cannot be read so."""

_OUTCOME_WORDS = re.compile(
    r"(?:^|[._])(?:success(?:ful)?|succeeded|resolved|solved|passed|correct|won|win|reward|score|outcome"
    r"|result|verdict|accuracy|acc)$|(?:^|\.)(?:rewards\.|scores\..*\bvalue\b)"
)
_TASK_NAMES = {"example_id", "instance_id", "item_id", "problem_id", "question_id", "task", "task_name"}
_MOST_PATHS = 200
_MOST_EPISODES = 1000


def messages_flag(first: Fields, trial: Trial) -> str | None:
    """For the field that gives the most steps."""
    lists = [path for path, value in _paths(first) if isinstance(value, list) and value]
    steps = {path: sum(len(e.turns) for e in trial(messages_field=path)) for path in lists}
    best = max(steps, key=steps.__getitem__, default=None)
    return f"--messages-field {shlex.quote(best)}" if best and steps[best] else None


def success_flag(first: Fields, trial: Trial) -> str | None:
    """For a field that is named like an outcome. One that varies is likelier than one that does not."""
    flags: dict[str, int] = {}
    for path, _ in _paths(first):
        if _OUTCOME_WORDS.search(field_name(path)):
            flag = f"--success-field {shlex.quote(path)}"
            if outcomes := {episode.success for episode in trial(success_field=path)} - {None}:
                flags[flag] = len(outcomes)
            elif any(episode.success is not None for episode in trial(success_field=path, success_reward=1)):
                flags[f"{flag} --success-reward R (the least that counts as success)"] = 0
    return max(flags, key=flags.__getitem__, default=None)


class TaskFields:
    """Watches episodes without a task for a field that tells them apart as a task's id would."""

    def __init__(self) -> None:
        self._seen = 0
        self._openings: dict[str, dict[Any, set[int]]] = defaultdict(lambda: defaultdict(set))
        """For each field and each value of it, the hashes of the messages before the first step."""

    @property
    def wants_more(self) -> bool:
        return self._seen < _MOST_EPISODES

    def watch(self, record: Fields, episode: Episode) -> None:
        self._seen += 1
        opening = episode.messages[: episode.turns[0].message if episode.turns else None]
        for name, value in record.items():
            if (
                field_name(name) in _TASK_NAMES
                and isinstance(value, str | int | float)
                and not is_blank(value)
            ):
                self._openings[name][value].add(hash(tuple(message["content"] for message in opening)))

    def names(self) -> set[str]:
        return set(self._openings)

    def likely(self) -> set[str]:
        return {name for name, openings in self._openings.items() if self._names_tasks(name, openings)}

    def _names_tasks(self, name: str, openings: dict[Any, set[int]]) -> bool:
        # A simulated user words one task in many ways, but a mere word over many prompts is a category.
        is_category = not field_name(name).endswith("_id") and any(
            len(prompts) > 1 and not re.search(r"[\d ]", str(value)) for value, prompts in openings.items()
        )
        return (len(openings) > 1 or self._seen == 1) and not is_category


def _paths(first: Fields) -> Iterator[tuple[str, Any]]:
    """The shallowest first."""
    found = [(name, unpacked(value)) for name, value in first.items()][:_MOST_PATHS]
    for path, value in found:
        if not isinstance(value, dict):
            yield path, value
        elif len(found) + len(value) <= _MOST_PATHS:
            found += [(f"{path}.{name}", unpacked(inner)) for name, inner in value.items()]
