"""One episode's requests to an endpoint: what is sent back, and what is changed if the server refuses it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from cope_data.actions import decode_arguments
from cope_data.episode import Message, Tool
from cope_envs.policies.completions import REASONING_FIELDS, Completion, read_completion
from cope_envs.policies.endpoint import Endpoint
from cope_envs.policies.metering import record_usage
from cope_envs.rollout.failures import BreakdownError, RefusedError

_LEFT_OUT = "left out"
_EVERY_TURN = "sent with every turn"
_LIMITS = ("max_tokens", "max_completion_tokens")
_TOO_LARGE = re.compile(
    r"too (large|long|big|many)|exceed|context|at most|(less|greater) than|range|\s[<>]=?\s", re.I
)
_MISSING = re.compile(r"missing|required|must be passed|without", re.I)


class ChatSession:
    """Providers' reasoning fields stay here, and out of the episode: signatures are of no use in a store."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._replies: dict[int, Completion] = {}
        """By the identity of their messages, since under a history window a message's place changes."""
        self._starts_in_thought = False

    async def ask(
        self, messages: Sequence[Message], tools: Sequence[Tool], fields: Mapping[str, Any]
    ) -> Message:
        """The reply, which may be empty. `fields` are the request's others; those that are None are not sent.

        Raises RefusedError only once a request has been accepted, since before that the fault is not the
        model's. A change that the server asks for holds for the rest of the run, if it mends the request.
        """
        endpoint = self._endpoint
        known = changes = endpoint.context.adaptations.get(endpoint.role, {})
        sent = [self._body(messages, tools, fields, changes)]
        while True:
            try:
                answer = await endpoint.post(sent[-1])
                break
            except RefusedError as refusal:
                for remedy in self._remedies(refusal.body, sent[-1]):
                    if (body := self._body(messages, tools, fields, changes | remedy)) not in sent:
                        changes = changes | remedy
                        sent.append(body)
                        break
                else:
                    if self._replies:
                        raise
                    raise BreakdownError(f"The first request was refused: {refusal}") from None
        endpoint.context.adapt(endpoint.role, dict(sorted(changes.items() - known.items())))
        endpoint.accepted_fields |= _doubtful_fields(sent[-1])
        return self._read(answer)

    def _read(self, answer: bytes) -> Message:
        endpoint = self._endpoint
        try:
            reply = read_completion(answer, starts_in_thought=self._starts_in_thought)
        except (ValueError, msgspec.DecodeError) as error:
            cause = endpoint.quote(str(error))
            raise BreakdownError(f"{endpoint} answered with no chat completion ({cause}).") from None
        self._replies[id(reply.message)] = reply
        self._starts_in_thought |= reply.started_in_thought
        record_usage(msgspec.structs.replace(reply.usage, model=endpoint.model), endpoint.role)
        if reply.usage.cut_off:
            endpoint.warn_once(
                f"A reply of {endpoint.model} was cut off at its token limit. Such a reply is played as it "
                "is, or as an empty one if it may have ended inside its reasoning."
            )
        return reply.message

    def _remedies(self, refusal: str, body: Mapping[str, Any]) -> Iterator[dict[str, str]]:
        """Changes that may mend a refused request, the likeliest first. None may excuse a full context."""
        yield from ({name: _LEFT_OUT} for name in ("temperature", "seed") if _names(refusal, name))
        suspects = (
            set() if _TOO_LARGE.search(refusal) else _doubtful_fields(body) - self._endpoint.accepted_fields
        )
        if any(_names(refusal, name) for name in suspects.intersection(_LIMITS)):
            yield from ({"max_tokens": f"sent as {name}"} for name in _LIMITS)
            yield {"max_tokens": _LEFT_OUT}
        order = (_EVERY_TURN, _LEFT_OUT) if _MISSING.search(refusal) else (_LEFT_OUT, _EVERY_TURN)
        yield from ({name: change} for name in REASONING_FIELDS if _names(refusal, name) for change in order)
        # Some servers refuse an unknown field without naming it.
        yield dict.fromkeys(suspects.intersection(REASONING_FIELDS), _LEFT_OUT)

    def _body(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        fields: Mapping[str, Any],
        changes: Mapping[str, str],
    ) -> dict[str, Any]:
        history = [_sendable(message, self._replies.get(id(message)), changes) for message in messages]
        body = {"model": self._endpoint.model, "messages": history, "tools": list(tools) or None, **fields}
        # OpenAI's newer models refuse the old name, and some servers know no other.
        old, new = (body.pop(name, None) for name in _LIMITS)
        name, limit = _LIMITS[self._endpoint.is_openai or new is not None], new or old
        if (change := changes.get("max_tokens", name)) != _LEFT_OUT:
            body[change.removeprefix("sent as ")] = limit
        return {
            name: value
            for name, value in body.items()
            if value is not None and changes.get(name) != _LEFT_OUT
        }


def _names(refusal: str, field: str) -> bool:
    """A field followed by its value is only the request, quoted back."""
    return re.search(rf"""\b{field}\b(?!\\?["']\s*:\s*\\?[-\d"'\[{{])""", refusal, re.I) is not None


def _doubtful_fields(body: Mapping[str, Any]) -> set[str]:
    """Those that not every server knows, and whose removal could also make room in a full context."""
    calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
    names: set[str] = set().union(*body["messages"], *calls)
    return names.intersection(REASONING_FIELDS) | (body.keys() & _LIMITS)


def _sendable(message: Message, reply: Completion | None, changes: Mapping[str, str]) -> Message:
    """A tool turn goes back with the reasoning that it came with, under the same names."""
    if message["role"] != "assistant":
        return message
    sent = dict(message)
    sent.pop("reasoning_content", None)
    for name, value in reply.reasoning.items() if reply else ():
        if changes.get(name, _EVERY_TURN if "tool_calls" in message else _LEFT_OUT) == _EVERY_TURN:
            sent[name] = value
    if changes.get("reasoning_content") == _EVERY_TURN:  # DeepSeek wants it even where there was none
        sent.setdefault("reasoning_content", message.get("reasoning_content", ""))
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = [call | {"function": _as_an_object(call["function"])} for call in calls]
        extras = reply.call_extras if reply and changes.get("extra_content") != _LEFT_OUT else []
        for call, extra in zip(sent["tool_calls"], extras, strict=False):
            if extra is not None:
                call["extra_content"] = extra
    return sent


def _as_an_object(function: dict[str, Any]) -> dict[str, Any]:
    """Servers refuse a history with arguments that are no JSON object."""
    arguments = decode_arguments(function["arguments"])
    if isinstance(arguments, dict):
        return function | {"arguments": function["arguments"].strip() or "{}"}
    return function | {"arguments": msgspec.json.encode({"malformed": arguments}).decode()}
