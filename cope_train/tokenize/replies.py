"""Reading a sampled reply in its model's own format: what it thought, what it said and what it called."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache, lru_cache, partial
from importlib import import_module
from importlib.metadata import version
from itertools import islice
from types import ModuleType
from typing import Any

import regex
from transformers.utils.versions import require_version

from cope_data._util.errors import InputError, MissingExtraError
from cope_data._util.hashing import digest
from cope_data.actions import as_json, read_action
from cope_data.episode import Message, Tool
from cope_train.tokenize.adapting import ANSWERED, ASKED, PROBE, calling
from cope_train.tokenize.chat_template import ChatTemplate
from cope_train.tokenize.spellings import CALLS, LLAMA, Field, delimiter, own_spelling

_THOUGHT_TAGS = ("think", "thinking", "thought", "reasoning")
_CALL = "<tool_call>"
# Written into a history, one could pass for the template's own.
_CONTROL_TOKEN = regex.compile(r"<\|\w+\|>")
_CODE_BLOCK = regex.compile(r"(`{3,})(?:(?!\1).)*\1", regex.DOTALL)
# The parser searches the rest of a reply anew after each marker, so one stuck in a loop would take minutes.
_MOST_MARKERS = 256
_TEXT: Field = {"content_args": {"strip": False}, "repeats": True, "join": ""}
_UNREADABLE = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError)


@cache
def reply_parsing() -> ModuleType:
    """transformers' parser. Only sampling needs it, so all else works beside tools that pin an older one."""
    try:
        require_version("transformers>=5.17")
    except ImportError:
        raise MissingExtraError(
            f"Sampling from a local model needs transformers 5.17 or newer, not {version('transformers')}. "
            "Upgrade it, or serve the model and use openai:MODEL."
        ) from None
    return import_module("transformers.utils.chat_parsing")


class ReplyReader:
    """Parses twice: an outline that cannot fail sets the thoughts aside, and only then are calls sought.

    So nothing in a thought acts, however the rest is broken.
    """

    def __init__(self, template: ChatTemplate, own: dict[str, Any] | None) -> None:
        """`own` is the tokenizer's response template, whose fields come before ours."""
        self._template, self._parsing = template, reply_parsing()
        self._problem = cache(self._find_problem)
        self._stop = regex.compile(r"\L<stops>", stops=template.stops)
        self._has_thoughts = bool(template.channels or own or "think>" in template.source)
        own_fields: dict[str, Field] = (own or {}).get("fields", {})
        self._own = [own_spelling(own_fields["tool_calls"])] if "tool_calls" in own_fields else []
        is_llama = regex.match(LLAMA.start, self._written(calling(1))[1])
        self._spellings = [*self._own, *CALLS, *([LLAMA] if is_llama else [])]

        thoughts = [_thought_in(tag) for tag in _THOUGHT_TAGS]
        thoughts += [_region(each.opens_thought, each.closes_thought) for each in template.channels]
        thoughts += [own_fields[key] for key in ("reasoning_content", "thinking") if key in own_fields]
        self._thoughts = {f"thought{n}": field | _TEXT for n, field in enumerate(thoughts)}
        self._thought_start = regex.compile(
            "|".join(delimiter(each, "open") for each in thoughts), regex.DOTALL
        )
        self._thought_start_at_end = regex.compile(
            rf"(?:{self._thought_start.pattern})\s*", regex.DOTALL | regex.REVERSE
        )
        markup = {f"markup{n}": _region(each.markup, "") for n, each in enumerate(template.channels)}
        starts = "|".join(dict.fromkeys(spelling.start for spelling in self._spellings))
        markers = [starts, *(delimiter(each, "close") for each in thoughts)]
        self._marker = regex.compile(
            "|".join(filter(None, markers + [each.markup for each in template.channels]))
        )
        self._fields = self._thoughts | markup
        self._fields["content"] = ({} if markup else own_fields.get("content", {})) | _TEXT
        self._fields["unread"] = {"open_pattern": f"(?={starts})", "transform": "{content}"} | _TEXT
        self._parser = cache(self._make_parser)
        self._read_without_tools = lru_cache(4096)(partial(self._read_all, tools=()))  # short replies recur

    def read(self, prompt: str, text: str, tools: Sequence[Tool], *, stopped: bool) -> Message:
        """The assistant message that `text` is, after `prompt`. It was cut off unless it `stopped`."""
        opened = self._left_open(prompt)
        if tools:
            return self._read_all(opened, text, tools, stopped)
        message = self._read_without_tools(opened, text, stopped=stopped)
        return deepcopy(message) if "tool_calls" in message else dict(message)

    def check(self, *, tools: bool) -> None:
        """Refuse a model whose chat template writes what would not be read back."""
        if problem := self._problem(tools):
            raise InputError(
                f"Cannot read the replies of {self._template.name}: its chat template writes {problem}. Give "
                "its tokenizer a `response_template`, or serve it and use openai:MODEL."
            )

    def _read_all(self, opened: str, text: str, tools: Sequence[Tool], stopped: bool) -> Message:
        text, *beyond = self._stop.split(text, maxsplit=1)  # a mark that is no single token stops no sampler
        stopped = stopped or bool(beyond) or text.endswith(tuple(self._template.closings))
        markers = (found for found in self._marker.finditer(text) if found[0])
        if too_many := next(islice(markers, _MOST_MARKERS, None), None):
            text, stopped = text[: too_many.start()], False
        message = self._read(opened, text, tools, stopped)
        if opened and stopped and not read_action(message):
            # A model that was fine-tuned on actions may skip the thought, and write an action alone.
            unthinking = self._read("", text, tools, stopped)
            if _is_action_alone(unthinking):
                return unthinking
        return message

    def _left_open(self, prompt: str) -> str:
        """The start of a thought, if the prompt ends with one."""
        start = self._thought_start_at_end.match(prompt, max(0, len(prompt) - 100))
        return str(start[0]) if start else ""

    def _read(self, opened: str, text: str, tools: Sequence[Tool], stopped: bool) -> Message:
        outline = self._parsing.parse_response(text, self._parser(None), prefix=opened)
        thought = "\n".join(filter(None, (outline.get(name, "").strip() for name in self._thoughts)))
        words, unread = outline.get("content", ""), outline.get("unread", "")
        if not self._has_thoughts and (not thought or (stopped and _CALL not in thought)):
            words, thought = text.removesuffix(unread), ""  # the history would have no other place for it
        elif words != text:
            words = words.strip()
        message: Message = {"role": "assistant", "content": words}
        if thought:
            message["reasoning_content"] = _CONTROL_TOKEN.sub("", thought)
        if not unread:
            return message
        for number in range(len(self._spellings)) if stopped else ():
            with suppress(*_UNREADABLE):
                calls, after = self._calls(number, unread, tools)
                return message | {"content": f"{words}\n{after}".strip(), "tool_calls": calls}
        # In the form that an env knows as a call, so that it is answered with an error and not passed on.
        attempt = _CONTROL_TOKEN.sub(" ", self._thought_start.split(unread, maxsplit=1)[0]).strip()
        return message | {"content": words + (attempt if attempt.startswith(_CALL) else _CALL + attempt)}

    def _calls(self, number: int, text: str, tools: Sequence[Tool]) -> tuple[list[dict[str, Any]], str]:
        """The calls and the words after them. Raises unless all are well formed in this spelling."""
        spelling = self._spellings[number]
        if not regex.match(spelling.start, text):
            raise ValueError("Another spelling.")
        ending = self._template.call_end if spelling in self._own else ""
        parsed = self._parsing.parse_response(
            text + ending, self._parser(number), prefix="", tools=list(tools)
        )
        found = [call for each in parsed["tool_calls"] for call in (each if type(each) is list else [each])]
        if "unread" in parsed or not found:
            raise ValueError("A call is malformed.")
        calls = []
        for place, call in enumerate(found):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if not (isinstance(name, str) and isinstance(arguments, dict)):
                raise ValueError("A call needs a name, and an object of arguments.")
            if spelling.field.get("content") == "xml-inline":
                arguments = _typed(arguments, {} if spelling.quoted else _parameters(name, tools))
            function = {"name": name, "arguments": as_json(arguments)}
            (name + function["arguments"]).encode()  # a lone surrogate could not be stored
            calls.append({"id": digest(function, place)[:9], "type": "function", "function": function})
        return calls, parsed.get("content", "").removesuffix(ending).strip()

    def _make_parser(self, spelling: int | None) -> Any:
        calls = {} if spelling is None else {"tool_calls": self._spellings[spelling].field}
        template = {"start_anchor_pattern": r"\A", "fields": self._fields | calls}
        try:
            return self._parsing.response_templates.load_response_template(template)
        except ValueError as error:
            if spelling is None or spelling < len(self._own):
                raise
            # Passing on to a looser spelling would misread the arguments.
            raise MissingExtraError(
                f"The tool calls of {self._template.name} need a newer transformers: {error}"
            ) from error

    def _written(self, reply: Message) -> tuple[str, str]:
        """The prompt and the reply, as the chat template writes them."""
        text, [(start, end)] = self._template.locate([ASKED], [reply], ())
        return text[:start], text[start:end]

    def _find_problem(self, tools: bool) -> str | None:
        probes = {"a message": ANSWERED}
        if self._template.adapter.takes_thoughts:
            probes["a thought"] = ANSWERED | {"reasoning_content": "Let me see."}
        if tools:
            probes |= {"a tool call": calling(1), "two tool calls": calling(2)}
        for what, reply in probes.items():
            prompt, written = self._written(reply)
            if read_action(self.read(prompt, written, (), stopped=True)) != read_action(reply):
                return f"{what} as {written.replace(PROBE, 'x')!r}"
        return None


def _region(opener: str, closer: str) -> Field:
    return {"open_pattern": opener, "close_pattern": closer}


def _thought_in(tag: str) -> Field:
    """Any model may write one. It may lack its opening tag, and a tag in quotes is none."""
    unopened = rf"(?<=\A|</{tag}>)(?=(?:(?!<{tag}>).)*?</{tag}>(?![^\w\s<\[{{]))"
    return _region(rf"(?i:(?<![\"'`])<{tag}>|{unopened})", f"(?i:</{tag}>)")


def _is_action_alone(message: Message) -> bool:
    """Calls or code without a word, or words that hold no thought, label or attempt at a call."""
    words = message["content"].strip()
    if "reasoning_content" in message or _CALL in words:
        return False
    if "```" in words and not _CODE_BLOCK.fullmatch(words):  # an env may run the block
        return False
    return not words if "tool_calls" in message else words == read_action(message)


def _parameters(name: str, tools: Sequence[Tool]) -> dict[str, Any]:
    function: dict[str, Any] = next(
        (each["function"] for each in tools if each["function"]["name"] == name), {}
    )
    return dict((function.get("parameters") or {}).get("properties") or {})


def _typed(arguments: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Read as literals the values that transformers left as text, though no schema says that they are."""
    return {
        name: _literal(value) if isinstance(value, str) and not _is_text(parameters.get(name, {})) else value
        for name, value in arguments.items()
    }


def _is_text(parameter: dict[str, Any]) -> bool:
    choices = [*parameter.get("anyOf", ()), *parameter.get("oneOf", ())]
    listed = any(isinstance(value, str) for value in parameter.get("enum", ()))
    return "string" in parameter.get("type", ()) or listed or any(map(_is_text, choices))


def _literal(text: str) -> Any:
    for decode in (json.loads, ast.literal_eval):  # some templates print Python's `[1, True]`
        with suppress(*_UNREADABLE):
            return json.loads(json.dumps(decode(text), allow_nan=False))
    return text
