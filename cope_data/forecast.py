"""What a forecast asks and answers: which rows an episode gives, and their messages."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct

from cope_data._util.arguments import Settings
from cope_data._util.errors import require_at_least
from cope_data.episode import Episode, Message, Turn

Layout = Literal["list", "turns"]

END_MARK = "<end>"


class Row(NamedTuple):
    """One forecast, as indices into its episode."""

    step: int
    targets: tuple[int, ...]
    """The steps whose actions are forecast."""
    ends: bool
    """The episode ended before the horizon, so the end mark follows the actions."""


@dataclass(frozen=True, kw_only=True)
class Targets(Settings):
    """Which actions each step forecasts."""

    actions: int = 3
    """How many actions each row forecasts, the current one included."""
    skip_rejected: bool = True
    """Leave actions that the environment rejected out of the targets. They stay in the history."""
    require_tool_call: bool = False
    """Drop targets that hold no tool call."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, actions=self.actions)

    def admits(self, turn: Turn) -> bool:
        """Whether a turn may be trained on as it was written, as SFT does."""
        if not turn.action:
            return turn.is_thought
        is_leak = END_MARK in turn.action and leaks_end_mark(turn.action)
        return (turn.valid or not self.skip_rejected) and not is_leak

    def forecasts(self, turn: Turn) -> bool:
        """Whether a turn's action may be a forecast's target. An empty one never is."""
        action = as_target(turn.action) if END_MARK in turn.action else turn.action
        return bool(action) and (turn.valid or not self.skip_rejected)

    def rows(self, episode: Episode) -> Iterator[Row]:
        turns = episode.turns if episode.whole else ()
        calls = tuple([bool(turn.calls) for turn in turns]) if self.require_tool_call else None
        return iter(_rows(self.actions, tuple(map(self.forecasts, turns)), calls))


@lru_cache(maxsize=1024)
def _rows(horizon: int, is_target: tuple[bool, ...], calls: tuple[bool, ...] | None) -> list[Row]:
    """Whether each step is a target, and, if a row needs a call, whether it is one. Episodes share these."""
    admitted = tuple(step for step, is_admitted in enumerate(is_target) if is_admitted)
    rows, passed = [], 0
    for step, is_admitted in enumerate(is_target):
        targets = admitted[passed : passed + horizon]
        if targets and (calls is None or any(calls[target] for target in targets)):
            rows.append(Row(step, targets, ends=len(targets) < horizon))
        passed += is_admitted
    return rows


class Wording(Struct, frozen=True, kw_only=True):
    """How a forecast is asked and answered. A dataset records its own, so ours is free to change."""

    layout: Layout
    request: str
    filler: str = "Next?"
    """The user's turn between two actions of the `turns` layout."""
    end_mark: str = END_MARK

    @classmethod
    def asking_for(cls, actions: int, layout: Layout) -> "Wording":
        """The request is the same at every step, so it never tells how many actions are left."""
        if actions == 1:
            return cls(layout=layout, request="Forecast your next action.")
        unit = "line" if layout == "list" else "turn"
        request = (
            f"Forecast your next {actions} actions, one a {unit}. If the episode ends first, write <end>."
        )
        return cls(layout=layout, request=request)

    def prompt(self, episode: Episode, row: Row) -> list[Message]:
        return [*episode.context(episode.turns[row.step]), self.request_message()]

    def request_message(self) -> Message:
        return {"role": "user", "content": self.request}

    def completion(self, episode: Episode, row: Row) -> list[Message]:
        turns = [episode.turns[step] for step in row.targets]
        ending = [self.end_mark] if row.ends else []
        if self.layout == "list":
            return [_said("\n".join([on_one_line(as_target(turn.action)) for turn in turns] + ending))]
        answers = [action_alone(episode, turn) for turn in turns] + [_said(mark) for mark in ending]
        filler = {"role": "user", "content": self.filler}
        return [message for answer in answers for message in (filler, answer)][1:]


def needs_turns(turn: Turn) -> bool:
    """Whether a line of a list would misspell this action: it spans lines, or a template must spell it."""
    return bool(turn.calls) or "\n" in turn.action


def layout_votes(episode: Episode, targets: Targets) -> tuple[int, int]:
    """How many of an episode's actions need the `turns` layout, and how many vote: see `choose_layout`."""
    voting = [turn for turn in episode.turns if turn.action and targets.admits(turn)]
    return len(voting) if episode.tools else sum(map(needs_turns, voting)), len(voting)


def choose_layout(votes: Iterable[tuple[int, int]]) -> Layout:
    """What `auto` means, given the `layout_votes` of all the successes: `turns` if a tenth need it.

    One odd action decides nothing, unless it is among three or fewer.
    """
    needing = voting = 0
    for own_needing, own_voting in votes:
        needing, voting = needing + own_needing, voting + own_voting
    is_usual = needing * 10 >= voting if needing > 1 else needing == 1 and voting <= 3
    return "turns" if is_usual else "list"


def leaks_end_mark(action: str) -> bool:
    """Whether a model that was trained on forecasts wrote one where a single action was due."""
    return END_MARK in action and (action.startswith(END_MARK) or action.rstrip(". \n").endswith(END_MARK))


def as_target(action: str) -> str:
    """Of a leaked forecast, only the first action. Dropping `done <end>` whole would end a target early."""
    if not leaks_end_mark(action):
        return action
    lines = action.rstrip(". \n").replace(END_MARK, "\n").splitlines()
    return next(filter(None, map(str.strip, lines)), "")


def action_alone(episode: Episode, turn: Turn) -> Message:
    if turn.calls and (native := episode.messages[turn.message].get("tool_calls")):
        return _said("") | {"tool_calls": native}
    return _said(as_target(turn.action))


def _said(text: str) -> Message:
    return {"role": "assistant", "content": text}


def on_one_line(action: str) -> str:
    return " ".join(filter(None, action.splitlines())) if "\n" in action else action
