"""The log formats. Each is recognised by its first record, and restates an episode as the plain log."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cope_data.logs.formats import (
    atif,
    conversations,
    harbor,
    inspect_logs,
    langfuse,
    mini_swe_agent,
    nemo_gym,
    openai_sft,
    openhands,
    openmanus,
    opentelemetry,
    react,
    scienceworld,
    steps,
    swe_agent,
    tau1,
    tau2,
    verifiers,
    verl,
)
from cope_data.logs.prompt_pairs import is_pair
from cope_data.logs.records import Fields, Record, by_field_name

# With one of these and no `messages`, a record is of some format that we would misread as bare outcomes.
_OTHER_HISTORIES = {"action", "chat_history", "conversations", "traj", "trajectory"}


class Format(NamedTuple):
    name: str
    recognises: Callable[[Fields], bool]
    read: Callable[[Record], Fields]
    regroup: Callable[[Iterator[Record]], Iterator[Record]] = iter
    """Gives a record for each episode, where the file has several in one record or one in several."""

    @property
    def suits_workers(self) -> bool:
        """Each record is an episode, and its reader can be imported in another process."""
        return self.regroup is iter and self in _BUILT_IN


def _is_plain(first: Fields) -> bool:
    named = by_field_name(first)
    fields = named.keys()
    if "messages" in fields:
        return True
    is_training_metrics = {"step", "seconds"} <= fields and "task_id" not in fields
    return bool(fields & {"success", "reward"} or is_pair(named)) and not (
        fields & _OTHER_HISTORIES or is_training_metrics
    )


def _read_plain(record: Record) -> Fields:
    return by_field_name(record.value)


PLAIN = Format("the plain log", _is_plain, _read_plain)
TAU2 = Format("τ²-bench", tau2.recognises, tau2.read, tau2.regroup)
_BUILT_IN = (
    TAU2,
    Format("τ-bench", tau1.recognises, tau1.read),
    Format("ShareGPT and AgentGym", conversations.recognises, conversations.read),
    Format("ReAct text", react.recognises, react.read),
    Format("OpenManus-RL chats", openmanus.recognises, openmanus.read),
    Format("nested steps", steps.recognises_nested, steps.read_nested),
    Format("flat steps", steps.recognises_flat, steps.read_flat, steps.regroup_flat),
    Format("ScienceWorld", scienceworld.recognises, scienceworld.read, scienceworld.regroup),
    Format("ATIF", atif.recognises, harbor.read, harbor.regroup),
    Format("Harbor", harbor.recognises, harbor.read, harbor.regroup),
    Format("mini-swe-agent", mini_swe_agent.recognises, mini_swe_agent.read),
    Format("SWE-agent", swe_agent.recognises, swe_agent.read),
    Format("OpenHands", openhands.recognises, openhands.read, openhands.regroup),
    Format("Inspect", inspect_logs.recognises, inspect_logs.read, inspect_logs.regroup),
    Format("verifiers results", verifiers.recognises_results, verifiers.read_results),
    Format("verifiers traces", verifiers.recognises_traces, verifiers.read_trace, verifiers.regroup_traces),
    Format("NeMo Gym", nemo_gym.recognises, nemo_gym.read),
    Format("verl", verl.recognises, verl.read),
    Format("Langfuse", langfuse.recognises, langfuse.read, langfuse.regroup),
    Format("OpenTelemetry", opentelemetry.recognises, opentelemetry.read, opentelemetry.regroup),
    Format("OpenAI fine-tuning", openai_sft.recognises, openai_sft.read),
    PLAIN,
)
_registered: dict[str, Format] = {}


def register_reader(
    name: str, recognises: Callable[[Fields], bool], read: Callable[[Fields], Fields]
) -> None:
    """Teach CoPE a log format. It is tried before the built-in ones, and replaces one of the same name.

    Args:
        name: What messages call the format.
        recognises: Is shown a log's first record, and says whether the log is of this format.
        read: Turns each record into an episode of the plain log.
    """

    def read_record(record: Record) -> Fields:
        if not isinstance(fields := read(record.value), dict):
            raise ValueError(f"the reader {name!r} must return a dict, got {type(fields).__name__}")
        return fields

    _registered[name] = Format(name, recognises, read_record)


def is_companion(path: Path) -> bool:
    """Whether a file in a folder belongs to a log beside it, whose reader takes what it needs from it."""
    try:
        return tau2.is_companion(path) or verifiers.is_companion(path) or harbor.is_companion(path)
    except ValueError:  # reading it as a log says what is wrong
        return False


def known_formats() -> list[Format]:
    """In the order in which they are tried."""
    _load_plugins()
    return [*reversed(_registered.values()), *(f for f in _BUILT_IN if f.name not in _registered)]


@cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points  # slow, and a worker has no use for it

    for plugin in entry_points(group="cope.readers"):
        plugin.load()
