"""A benchmark's episode in any format, known by its task's id or wording: its kind and its rejections."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from cope_data.episode import Message, Turn

# Each kind, and how the benchmark words a task of it. The first that fits counts.
_ALFWORLD_GOALS = {
    "look_at_obj_in_light": r"look at \w+ under the|examine the \w+ with the",
    "pick_clean_then_place_in_recep": r"put a clean \w+ in|clean some",
    "pick_heat_then_place_in_recep": r"put a hot \w+ in|heat some",
    "pick_cool_then_place_in_recep": r"put a cool \w+ in|cool some",
    "pick_two_obj_and_place": r"put two|find two",
    "pick_and_place_simple": r"put a \w+ in|put some \w+ on",
}
_SCIENCEWORLD_GOALS = {
    "boil": r"boil .* focus on the substance",
    "melt": r"melt .* focus on the substance",
    "freeze": r"freeze .* focus on the substance",
    "change-the-state-of-matter-of": r"change the state of matter of",
    "use-thermometer": r"measure the temperature of .* focus on the thermometer",
    "measure-melting-point-unknown-substance": r"measure the melting point of (?:\w+ )?unknown substance",
    "measure-melting-point-known-substance": r"measure the melting point of .* focus on the thermometer",
    "power-component-renewable-vs-nonrenewable-energy": r"turn on .*renewable power source",
    "power-component": r"turn on .* create an electrical circuit",
    "test-conductivity-of-unknown-substances": r"determine if unknown substance \w+ is electrically",
    "test-conductivity": r"determine if .* is electrically conductive",
    "find-living-thing": r"find a\(n\) living thing",
    "find-non-living-thing": r"find a\(n\) non-living thing",
    "find-plant": r"find a\(n\) plant",
    "find-animal": r"find a\(n\) animal",
    "grow-plant": r"grow a .* plant from seed",
    "grow-fruit": r"grow a .* crosspollinated",
    "chemistry-mix": r"use chemistry to create the substance",
    "chemistry-mix-paint-tertiary-color": r"use chemistry to create .* focus on the intermediate",
    "chemistry-mix-paint-secondary-color": r"use chemistry to create \S+ paint",
    "lifespan-longest-lived-then-shortest-lived": r"find the animal with the longest life span, then",
    "lifespan-longest-lived": r"find the animal with the longest life span",
    "lifespan-shortest-lived": r"find the animal with the shortest life span",
    "identify-life-stages-1": r"focus on the \d+ life stages of",
    "identify-life-stages-2": r"focus on the life stages of",
    "inclined-plane-determine-angle": r"determine which of the two inclined planes \(.*\) has the \w+ angle",
    "inclined-plane-friction-unnamed-surfaces": r"determine which of the two inclined planes \(unknown",
    "inclined-plane-friction-named-surfaces": r"determine which of the two inclined planes",
    "mendelian-genetics-unknown-plant": r"determine whether .* recessive trait in the unknown",
    "mendelian-genetics-known-plant": r"determine whether .* recessive trait in the",
}

_GOAL = "Your task is to"
_ALFWORLD_KIND = "|".join(_ALFWORLD_GOALS)
_ALFWORLD_ID = re.compile(rf"({_ALFWORLD_KIND})-")
_ALFWORLD_PATH = re.compile(rf"(?:\A|[/\\])((?:{_ALFWORLD_KIND})-[^/\\]+)[/\\](trial_[^/\\]+)")
_SCIENCEWORLD_ID = re.compile(rf"({'|'.join(_SCIENCEWORLD_GOALS)})/\d+")


def _any_of(goals: dict[str, str], colon: str) -> re.Pattern[str]:
    """Its group number tells the kind."""
    return re.compile(f"{_GOAL}{colon} (?:{'|'.join(f'({goal})' for goal in goals.values())})")


def _answer(words: str) -> re.Pattern[str]:
    """As a whole observation, or as the latest in a prompt that also recalls earlier ones."""
    return re.compile(rf"(?:\A\s*(?:Observation(?: \d+)?:\s*)?|current observation is: )(?:{words})")


_ALFWORLD_GOAL, _SCIENCEWORLD_GOAL = _any_of(_ALFWORLD_GOALS, ":"), _any_of(_SCIENCEWORLD_GOALS, "")
_REJECTIONS = {
    "alfworld": _answer(r"Nothing happens\."),
    "scienceworld": _answer(r"No known action matches that input\.|Unknown action\."),
}


class KnownBenchmark(NamedTuple):
    env: str
    kind: str | None

    @property
    def tells_rejections(self) -> bool:
        return self.env in _REJECTIONS

    def with_rejections(self, turns: list[Turn], messages: Sequence[Message]) -> list[Turn]:
        rejection = _REJECTIONS[self.env]
        answers = [*(message["content"] for message in messages[1:]), ""]
        return [replace(t, valid=False) if rejection.search(answers[t.message]) else t for t in turns]


def recognise(task_id: str | None, opening: Sequence[Message]) -> KnownBenchmark | None:
    """`opening` is all that the agent saw before its first step."""
    if task_id and (named := _ALFWORLD_ID.match(task_id)):
        return KnownBenchmark("alfworld", named[1])
    if task_id and (named := _SCIENCEWORLD_ID.fullmatch(task_id)):
        return KnownBenchmark("scienceworld", named[1])
    return _by_prompt("\n".join([message["content"] for message in opening]))


@lru_cache(maxsize=16)  # a task's tries mostly stand together
def _by_prompt(text: str) -> KnownBenchmark | None:
    if "apis.supervisor." in text:  # so that `push` knows it
        return KnownBenchmark("appworld", None)
    if (start := text.rfind(_GOAL)) < 0:  # the last, since worked examples come first
        return None
    if "You are in the middle of a room" in text or "ALFRED" in text:
        return KnownBenchmark("alfworld", _kind(_ALFWORLD_GOAL.match(text, start), _ALFWORLD_GOALS))
    kind = _kind(_SCIENCEWORLD_GOAL.match(text, start, start + 500), _SCIENCEWORLD_GOALS)
    return KnownBenchmark("scienceworld", kind) if kind else None


def alfworld_task(name: Any) -> Any:
    """The path of an ALFWorld game as its task's id. Anything else stays as it is."""
    game = _ALFWORLD_PATH.search(name) if isinstance(name, str) else None
    return f"{game[1]}/{game[2]}" if game else name


def _kind(found: re.Match[str] | None, goals: dict[str, str]) -> str | None:
    return list(goals)[found.lastindex - 1] if found and found.lastindex else None
