"""The record of how a run was played: naming it in a heading, and telling two runs' apart."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cope_data._util.errors import describe_changes
from cope_data._util.files import as_path
from cope_data.store import Store

if TYPE_CHECKING:
    from cope_data.logs.sources import Sources

Record = Mapping[str, Any]

_MEANT_TO_DIFFER = ("policy", "weights", "imported")
_SAID_ELSEWHERE = ("played", "prompt_file", "replaced_prompt", "prompt_before_start")
"""`env_settings`, `data` and `prompt` change with these."""


def read_record(source: "Sources") -> Record:
    """The last file's, which also has what was learned of the server while playing. Empty for a log."""
    path = source.path if isinstance(source, Store) else source
    marks = Store(path).settings() if isinstance(path, str | os.PathLike) and as_path(path).is_dir() else []
    return marks[-1] if marks else {}


def what_was_played(record: Record, *more: str) -> str:
    """Such as 'tau2 (test, airline, version 1.0)'. Empty if the record does not say."""
    played = record.get("played") or record.get("env_settings", {})
    prompt = f"prompt {record['prompt_file']['name']}" if "prompt_file" in record else ""
    details = ", ".join(map(str, filter(None, [played.get("split"), played.get("edition"), prompt, *more])))
    return f"{record['env']} ({details})" if details else str(record.get("env", ""))


def record_warnings(names: Sequence[str], records: Sequence[Record]) -> list[str]:
    """Each caveat, and each run whose conditions are unknown, or differ from the first's."""
    conditions = list(map(_conditions, records))
    warnings = sorted({str(record["caveat"]) for record in records if record.get("caveat")})
    if unknown := [name for name, known in zip(names, conditions, strict=True) if not known]:
        warnings.append(f"Nothing records how {' or '.join(unknown)} was run, so the conditions may differ.")
    first = conditions[0]
    for name, record, other in zip(names, records, conditions, strict=True):
        if first and other and first != other:
            before = dict(first)
            if before.get("prompt") != other.get("prompt"):
                before["prompt"], other["prompt"] = _prompt(records[0]), _prompt(record)
            pair = "The two" if len(names) == 2 else f"{names[0]} and {name}"
            warnings.append(f"{pair} were run under different conditions: {describe_changes(before, other)}.")
    return warnings


def _conditions(record: Record) -> dict[str, Any]:
    aside = _MEANT_TO_DIFFER + _SAID_ELSEWHERE
    return {name: value for name, value in record.items() if name not in aside and value != {}}


def _prompt(record: Record) -> str:
    return f"{record.get('prompt_file', {}).get('name', 'chat')} ({record.get('prompt')})"
