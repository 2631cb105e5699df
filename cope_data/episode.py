"""The record that every other part of CoPE speaks."""

from itertools import groupby
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from cope_data._util.errors import plural
from cope_data._util.hashing import digest
from cope_data.usage import Usage

Message = dict[str, Any]
"""One chat message in OpenAI's shape. `content` is always a string, and a call's `arguments` JSON text."""

Tool = dict[str, Any]
"""One tool schema in OpenAI's shape: `{"type": "function", "function": {"name": ...}}`."""

Status = Literal["finished", "truncated", "error"]
"""`truncated` ran out of steps or context, and counts. `error` met a broken simulator, and never counts."""

UNKNOWN_KIND = "unknown"


class Sample(Struct, frozen=True):
    """The very tokens that a sampler read and wrote for one turn."""

    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]


class Turn(Struct, frozen=True, omit_defaults=True, gc=False):
    """One step of the agent: an assistant message, and what it did."""

    message: int
    """Its index in the episode's messages."""
    action: str
    calls: tuple[str, ...] = ()
    """The names of the tools called, when the action is the message's tool calls."""
    valid: bool = True
    """False when the environment rejected the action."""
    sample: Sample | None = None
    start: int = 0
    """The index at which its chat starts. The agent saw the messages from there up to `message`.

    A turn whose prompt does not continue the one before, as under a history window, starts a new chat.
    """

    @property
    def is_thought(self) -> bool:
        """A step that only thinks, as in ReAct. Any other reply without an action is invalid."""
        return self.valid and not self.action


class Episode(Struct, frozen=True, kw_only=True):
    """One attempt at one task."""

    id: str
    env: str = ""
    task_id: str | None = None
    kind: str = UNKNOWN_KIND
    policy: str = ""
    training_step: int = 0
    repeat: int = 0
    extra_try: bool = False
    """Played only because earlier tries gave too few successes. It is trained on, but counts in no rate."""
    importance: float = 1.0
    """Its task's chance in a uniform draw, over that in the draw which chose it. Rates and weights use it."""
    status: Status = "finished"
    error: str | None = None
    """What broke; or, where the status is `truncated`, the endpoint's refusal that ended the episode."""
    success: bool | None = None
    """None when the log does not say."""
    score: float | None = None
    """The benchmark's partial credit, 1.0 at best."""
    tools: tuple[Tool, ...] = ()
    messages: tuple[Message, ...] = ()
    turns: tuple[Turn, ...] = ()
    whole: bool = True
    """False when the log kept only part of the history. Such an episode counts, but gives no forecast."""
    has_image: bool = False
    """A message held an image or other media. Only text is kept, so the episode is not `whole` either."""
    rejections_known: bool = True
    """False when the log does not tell which actions were rejected, so that every turn passes for valid."""
    seconds: float | None = None
    """From its reset to its end, waiting included. None unless CoPE played it."""
    usage: dict[str, Usage] = {}
    """The tokens that it took, by role: the `agent`'s, and those of an env's own models."""

    def __eq__(self, other: object) -> bool:
        """`seconds` and `usage` do not count: they vary with the server's load and cache."""
        return isinstance(other, Episode) and self._content() == other._content()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.id)

    def _content(self) -> tuple[Any, ...]:
        return astuple(replace(self, seconds=None, usage={}))

    def __repr__(self) -> str:
        outcome = {True: "success", False: "failure", None: "no outcome"}[self.success]
        facts = [
            self.task_id is not None and f"task {self.task_id!r}",
            self.kind != UNKNOWN_KIND and f"kind {self.kind!r}",
            "error" if self.status == "error" else outcome,
            self.status == "truncated" and "truncated",
            plural(len(self.turns), "step"),
        ]
        return f"<Episode {self.id!r}: {', '.join(fact for fact in facts if fact)}>"

    def context(self, turn: Turn) -> tuple[Message, ...]:
        """The messages that the agent saw before one of its turns."""
        return self.messages[turn.start : turn.message]

    def chats(self) -> list["Episode"]:
        """The episode in parts, each of whose turns saw all that stands before it. Mostly there is one."""
        if not (self.turns and self.turns[-1].start):
            return [self]
        parts = {start: list(turns) for start, turns in groupby(self.turns, lambda turn: turn.start)}
        return [
            replace(
                self,
                messages=self.messages[start:end],
                turns=tuple(replace(turn, message=turn.message - start, start=0) for turn in turns),
            )
            for (start, turns), end in zip(parts.items(), [*list(parts)[1:], None], strict=True)
        ]

    @property
    def group_id(self) -> str:
        """Shared by one policy's attempts at one task at one training step. Without a task, by none."""
        if self.task_id is None:
            return digest(self.id)
        return digest(self.env, self.task_id, self.policy, self.training_step)
