"""A log's messages as an episode's messages and steps."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from cope_data.actions import decode_arguments, read_text_action, read_turn
from cope_data.episode import Episode, Message, Tool, Turn
from cope_data.logs import responses
from cope_data.logs.dialects import restate
from cope_data.logs.records import MAX_NESTING, Fields, check_nesting
from cope_data.logs.tool_schemas import parameters
from cope_data.logs.written_actions import is_marked_up, narrow_actions
from cope_data.messages import LoggedMessage

_Name = Annotated[str, Meta(min_length=1)]


class _MarkedMessage(LoggedMessage):
    action: str | None = None
    valid: bool | None = None
    loss: bool = True
    weight: Any = None  # OpenAI's fine-tuning files say `"loss": false` with a weight of 0
    is_error: bool | None = None
    has_image: bool = False


class _StoredFunction(Struct, forbid_unknown_fields=True):
    name: _Name
    arguments: str

    def __post_init__(self) -> None:
        _check_nesting_of_text(self.arguments)


class _StoredCall(Struct, forbid_unknown_fields=True):
    id: str
    type: Literal["function"]
    function: _StoredFunction


class _StoredMessage(Struct, forbid_unknown_fields=True, gc=False):
    """A message that is already just as we store it, but for a null `content`."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    tool_calls: Annotated[list[_StoredCall], Meta(min_length=1)] = []
    tool_call_id: str = ""
    name: _Name = ""


@dataclass(slots=True)
class LoggedChat:
    messages: list[Message]
    turns: list[Turn]
    has_image: bool = False
    marks_rejections: bool = False
    """Some message says whether an action was accepted."""


def read_chat(logged: list[Any], tools: tuple[Tool, ...], *, brief: bool = False) -> LoggedChat:
    """Most messages need no restating. Those are kept as they are, several times as fast.

    With `brief`, they give no turn after the first.
    """
    messages: list[Message] = []
    turns: list[Turn] = []
    chat = LoggedChat(messages, turns)
    written: list[int] = []  # the turns whose text may hold a fence, a tag or JSON
    spoken_to, start = False, 0
    for number, raw in enumerate(logged):
        if type(raw) is dict and len(raw) == 2 and type(text := raw.get("content")) is str:
            role = raw.get("role")
            if role == "user":
                spoken_to = True
                messages.append(raw)
                continue
            if role == "assistant" and spoken_to and ("<" not in text or "<tool_call>" not in text):
                if not (brief and turns):
                    if "`" in text or "{" in text or ("=" in text and "<function=" in text):
                        written.append(len(turns))
                    action = read_text_action(text)
                    turns.append(Turn(len(messages), action, (), action != "", None, start))
                messages.append(raw)
                continue
            if role == "system":
                messages.append(raw)
                continue
        if spoken_to and _is_stored_call_or_result(raw):
            if raw["role"] == "assistant" and not (brief and turns):
                turns.append(read_turn(len(messages), raw, start=start))
            messages.append(raw if raw.get("content") else raw | {"content": ""})
            continue
        if responses.is_item(raw):
            return read_chat(responses.as_messages(logged), tools, brief=brief)
        if isinstance(raw, dict) and raw.get("new_chat") is True:
            start = len(messages)
        for message in _parse(raw, number, tools):
            messages.append(message.to_openai())
            chat.has_image |= message.has_image
            chat.marks_rejections |= message.valid is not None or message.is_error is not None
            if message.role == "assistant":
                # Beside calls, `action` is another spelling of them, and a target must match its history.
                executed = None if message.tool_calls else message.action
                valid = message.valid is not False
                turn = read_turn(len(messages) - 1, messages[-1], executed=executed, valid=valid, start=start)
                if message.valid and executed == "":  # a step that only thinks
                    turn = replace(turn, valid=True)
                is_greeting = not spoken_to and executed is None and _is_plain_words(turn, message.text)
                if message.loss and message.weight != 0 and not is_greeting:
                    if executed is None and not turn.calls:
                        written.append(len(turns))
                    turns.append(turn)
            elif message.role != "system":
                spoken_to = True
                # Results are matched to calls by position, because logs reuse call ids.
                if message.is_error and turns and turns[-1].start == start:
                    turns[-1] = replace(turns[-1], valid=False)
    if written:
        narrow_actions(turns, written, messages)
    return chat


def _is_plain_words(turn: Turn, text: str) -> bool:
    return turn.action == text.strip() and not is_marked_up(text)


def opens_with_greeting(episode: Episode) -> bool:
    """Whether the agent speaks first, in a message that is no step."""
    for number, message in enumerate(episode.messages):
        if message["role"] != "system":
            return message["role"] == "assistant" and not (
                episode.turns and episode.turns[0].message == number
            )
    return False


def _is_stored_call_or_result(raw: Any) -> bool:
    try:
        message = msgspec.convert(raw, _StoredMessage)
    except msgspec.ValidationError:
        return False
    return bool(message.tool_calls or message.role == "tool") and "<tool_call>" not in (message.content or "")


def _check_nesting_of_text(arguments: str) -> None:
    if len(arguments) > MAX_NESTING and arguments.count("[") + arguments.count("{") > MAX_NESTING:
        check_nesting(decode_arguments(arguments))


def _parse(raw: Any, number: int, tools: tuple[Tool, ...]) -> list[_MarkedMessage]:
    try:
        if not isinstance(raw, dict):
            raise ValueError(f"Expected an object with `role` and `content`, got {raw!r:.40}")
        parsed = [msgspec.convert(message, _MarkedMessage, strict=False) for message in restate(raw)]
    except ValueError as error:
        cause, _, inside = str(error).partition(" - at `$")
        advice = ". Messages of another shape need `cope_data.register_reader`" * cause.endswith("`role`")
        raise ValueError(f"{cause} - at `messages[{number}]{inside or '`'}{advice}") from error
    for message in parsed:
        for call in message.tool_calls or ():
            if isinstance(call.arguments, dict):
                check_nesting(call.arguments)
                call.arguments = _own_arguments(call.arguments, call.name, tools)
            elif call.arguments:
                _check_nesting_of_text(call.arguments)
    return parsed


def _own_arguments(arguments: Fields, name: str | None, tools: tuple[Tool, ...]) -> Fields:
    """Less the nulls that a table added for the parameters of other tools."""
    if None in arguments.values():
        for tool in tools:
            if tool["function"]["name"] == name:
                own = parameters(tool["function"])
                return {key: value for key, value in arguments.items() if value is not None or key in own}
    return arguments
