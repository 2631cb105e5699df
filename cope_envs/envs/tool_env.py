"""An env whose actions are calls of typed Python functions."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, ItemsView, Iterator, KeysView, Sequence, ValuesView
from dataclasses import replace
from typing import Any, get_type_hints
from urllib.error import URLError

import docstring_parser
import msgspec

from cope_data._util.errors import CopeError, InputError
from cope_data._util.secrets import without_secrets
from cope_data.episode import Tool
from cope_envs.base import Outcome, Task, TextEnv
from cope_envs.prompts.calls import Call, Malformed, join_results, read_move

_NOT_THE_AGENTS_FAULT = (CopeError, ConnectionError, TimeoutError, MemoryError)
_HTTPX_FAULTS = ("NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError")
_CLIENT_FAULTS = {
    "requests": ("ConnectionError", "Timeout", "ChunkedEncodingError"),
    "httpx": _HTTPX_FAULTS,
    "httpx2": _HTTPX_FAULTS,
}
"""By package, the lost connections and timeouts that inherit from neither of Python's own."""


class ToolEnv(TextEnv):
    """Pass the functions as `tools`, and implement `start` and `respond`.

    A function's name, type hints and docstring make its schema. It returns text, a value to be shown as JSON,
    or an `Outcome`, which can end the episode. What it raises is shown to the agent, as an invalid action.
    """

    has_tools = True

    def __init__(self, tasks: Sequence[Task], max_steps: int, tools: Sequence[Callable[..., Any]]) -> None:
        super().__init__(tasks, max_steps)
        self._functions = {each.name: each for each in map(_TypedFunction, tools)}
        if len(self._functions) < len(tools):
            raise InputError(f"Each of {type(self).__name__}'s tools needs a name of its own.")
        self._schemas = tuple(each.schema for each in self._functions.values())
        self._offer_tools()

    @abstractmethod
    def respond(self, text: str) -> Outcome:
        """What follows a reply that calls no tool, such as a final answer."""

    def act(self, action: str) -> Outcome:
        calls = read_move(action, self._schemas).calls
        if not calls:
            return self.respond(action)
        outcomes: list[Outcome] = []
        for call in calls:
            if outcomes and (outcomes[-1].done or outcomes[-1].success):
                outcomes.append(outcomes[-1]._replace(observation="Not run: the episode has ended."))
            else:
                outcomes.append(self._run(call))
        texts = [outcome.observation for outcome in outcomes]
        return outcomes[-1]._replace(
            observation=join_results(texts) if len(texts) > 1 else texts[0],
            valid=all(outcome.valid for outcome in outcomes),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        started = super().reset(seed=seed, options=options)
        self._offer_tools()  # `start` may have set another prompt
        return started

    def _offer_tools(self) -> None:
        if not (self.prompt.tools and self.prompt.typed_calls):
            self.prompt = replace(self.prompt, tools=self.prompt.tools or self._schemas, typed_calls=True)

    def _run(self, call: Call | Malformed) -> Outcome:
        if isinstance(call, Malformed):
            return Outcome(call.complaint, valid=False)
        if call.name not in self._functions:
            known = ", ".join(self._functions)
            return Outcome(f"Error: There is no tool {call.name!r}, only {known}.", valid=False)
        return self._functions[call.name](call.arguments)


class _TypedFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.name = function, getattr(function, "__name__", repr(function))
        if not self.name.isidentifier() or inspect.iscoroutinefunction(function):
            raise InputError(
                f"A tool is a function or method made with `def`, and not async; got {self.name}."
            )
        try:
            self._arguments = _arguments_of(function)
            self.schema = _schema(function, self._arguments)
        except (TypeError, NameError) as error:
            raise InputError(f"The tool {self.name} cannot be described in JSON: {error}") from None

    def __call__(self, written: dict[str, Any]) -> Outcome:
        try:
            # Not strict, since a model often quotes a number.
            arguments = msgspec.convert(written, self._arguments, strict=False)
            result = self._function(**{name: getattr(arguments, name) for name in written})
            if isinstance(result, Iterator):  # a generator's code runs only now
                result = list(result)
        except Exception as error:
            if not _is_the_agents_fault(error):
                raise
            return Outcome(f"Error: {without_secrets(f'{type(error).__name__}: {error}')}", valid=False)
        if isinstance(result, Outcome):
            return result
        return Outcome(
            result if isinstance(result, str) else msgspec.json.encode(result, enc_hook=_plain).decode()
        )


def _is_the_agents_fault(error: Exception) -> bool:
    cause = error.reason if isinstance(error, URLError) else error
    return not isinstance(cause, _NOT_THE_AGENTS_FAULT) and not any(
        kind.__name__ in _CLIENT_FAULTS.get(kind.__module__.partition(".")[0], ())
        for kind in type(error).__mro__
    )


def _plain(value: Any) -> Any:
    """As text, NumPy's numbers would be quoted, a long array cut short, and an iterator only an address."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return (
        list(value) if isinstance(value, Iterator | KeysView | ValuesView | ItemsView | range) else str(value)
    )


def _arguments_of(function: Callable[..., Any]) -> type[msgspec.Struct]:
    hints = get_type_hints(function, include_extras=True)
    fields = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hints or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            raise TypeError(f"`{parameter}` must be a parameter with a type, which can be given by name.")
        default = msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default
        if isinstance(default, list | dict | set):  # which msgspec takes only from a factory
            default = msgspec.field(default_factory=default.copy)
        fields.append((name, hints[name], default))
    return msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _schema(function: Callable[..., Any], arguments: type[msgspec.Struct]) -> Tool:
    types = msgspec.json.schema(arguments)["$defs"]
    own = types.pop(arguments.__name__)
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    for described in docstring.params:
        if described.arg_name in own["properties"]:
            own["properties"][described.arg_name]["description"] = described.description
    parameters = {name: own[name] for name in ("type", "properties", "required")}
    described_tool = {
        "name": function.__name__,
        "description": (docstring.description or "").strip(),
        "parameters": parameters | ({"$defs": types} if types else {}),
    }
    return {"type": "function", "function": described_tool}
