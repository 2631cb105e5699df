"""The plain log: one object an episode. Every other format is restated as this, and then read here."""

import math
from typing import Annotated, Any

import msgspec

from cope_data._util.secrets import without_secrets
from cope_data.episode import UNKNOWN_KIND, Episode, Status
from cope_data.logs import known_benchmarks
from cope_data.logs.chat import read_chat
from cope_data.logs.records import Fields, is_blank, label, unpacked
from cope_data.logs.tool_schemas import as_tools

_YES = ("true", "yes", "pass", "passed", "success", "correct", "resolved")
_NO = ("false", "no", "fail", "failed", "failure", "incorrect", "unresolved")
_WORDS = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
_NO_VALUE = {"", "nan", "na", "n/a", "#n/a", "null", "none"}
_STATUSES: dict[str, Status] = {"truncated": "truncated", "error": "error"}

_Count = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**62)]


class _Entry(msgspec.Struct):
    messages: Any = None
    system: Any = None
    tools: Any = None
    success: Any = None
    reward: Any = None
    id: Any = None
    env: Any = None
    task_id: Any = None
    kind: Any = None
    policy: Any = None
    training_step: _Count | None = None
    repeat: _Count | None = None
    extra_try: bool | None = None
    status: Any = None
    error: Any = None
    score: Any = None
    whole: bool | None = None
    rejections_known: bool | None = None
    images: Any = None  # LLaMA-Factory and TRL keep media beside the messages
    videos: Any = None
    audios: Any = None


def read_episode(fields: Fields, success_reward: float | None, *, brief: bool = False) -> Episode:
    """Raises ValueError, with the cause alone, where the fields cannot be read.

    With `brief`, a failure at a named task may lack the turns after its first.
    """
    entry = msgspec.convert(fields, _Entry, strict=False)
    success = _success(entry, success_reward)
    task_id, kind = label(entry.task_id, "the task"), label(entry.kind, "the kind")
    env = label(entry.env, "`env`")
    tools = as_tools([unpacked(tool) for tool in _list(entry.tools, "tools")]) if entry.tools else ()
    logged = _list(entry.messages, "messages")
    if logged and isinstance(logged[0], str):
        logged = [unpacked(message) for message in logged]
    chat = read_chat(
        _with_system(logged, entry.system), tools, brief=brief and bool(task_id) and success is False
    )
    messages, turns = chat.messages, chat.turns
    has_image = chat.has_image or bool(entry.images or entry.videos or entry.audios)
    rejections_known = chat.marks_rejections if entry.rejections_known is None else entry.rejections_known
    opening = messages[: turns[0].message] if turns else messages
    if benchmark := known_benchmarks.recognise(task_id, opening):
        env, kind = env or benchmark.env, kind or benchmark.kind
        if benchmark.tells_rejections:
            turns, rejections_known = benchmark.with_rejections(turns, messages), True
    status = _STATUSES.get(str(entry.status).strip().lower(), "finished") if entry.status else "finished"
    return Episode(
        id=label(entry.id, "`id`") or "",
        env=env or "",
        task_id=task_id,
        kind=kind or UNKNOWN_KIND,
        policy=label(entry.policy, "`policy`") or "",
        training_step=entry.training_step or 0,
        repeat=entry.repeat or 0,
        extra_try=bool(entry.extra_try),
        status=status,
        error=str(without_secrets(entry.error)) if status == "error" and entry.error else None,
        success=success,
        score=_number(entry.score, "`score` must be a number"),
        tools=tools,
        messages=tuple(messages),
        turns=tuple(turns),
        # A first step that follows nothing at all was taken on a prompt that the log has lost.
        whole=entry.whole is not False and not has_image and not (turns and turns[0].message == 0),
        has_image=has_image,
        rejections_known=rejections_known,
    )


def _list(value: Any, name: str) -> list[Any]:
    if is_blank(value := unpacked(value)):
        return []
    if not isinstance(value, list):
        raise ValueError(f"`{name}` must be a list, or the JSON text of one; got {value!r:.40}")
    return value


def _with_system(logged: list[Any], system: Any) -> list[Any]:
    """Anthropic and ShareGPT keep the system prompt beside the messages."""
    if not (logged and system and isinstance(system, str | list)):
        return logged
    has_own = isinstance(logged[0], dict) and "system" in (logged[0].get("role"), logged[0].get("from"))
    return logged if has_own else [{"role": "system", "content": system}, *logged]


def _success(entry: _Entry, success_reward: float | None) -> bool | None:
    if success_reward is None and isinstance(entry.success, bool):
        return entry.success
    given = {"success": entry.success, "reward": entry.reward}
    for name in given if success_reward is None else reversed(given):
        value = given[name]
        if isinstance(value, bool | str) and (word := _WORDS.get(str(value).strip().lower())) is not None:
            return word
        if (reward := _number(value, f"`{name}` must be true, false or a number")) is None:
            continue
        if success_reward is not None:
            return reward >= success_reward
        if reward not in (0, 1):
            raise UnclearRewardError(
                f"`{name}` must be true, false, 1 or 0, got {value!r:.40}. "
                "Give the least reward that counts as success with --success-reward"
            )
        return reward == 1
    return None


def _number(value: Any, rule: str) -> float | None:
    if value is None or (isinstance(value, str) and value.strip().lower() in _NO_VALUE):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{rule}, got {value!r:.40}") from None
    return None if math.isnan(number) else number


class UnclearRewardError(ValueError):
    """Never skipped as a bad record: that would quietly drop the very episodes that earned a reward."""
