"""The settings of the commands on envs. Each is a flag of its command and a keyword of its function."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from cope_data._util.arguments import Settings
from cope_data._util.errors import InputError, require_at_least
from cope_data.analysis.settings import PageSettings, PriceSettings

if TYPE_CHECKING:
    from cope_data._util.files import StrPath

    TaskList = StrPath | Sequence[str]
else:
    from pathlib import Path as StrPath  # all that a command line can give

    TaskList = StrPath

_EXTRA_TRIES_A_SUCCESS = 7


class Tries(NamedTuple):
    """Each task gets `least`, and then more until it has `successes` or has had `most`."""

    least: int
    most: int
    successes: int = 0


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a model writes its turns."""

    temperature: float
    max_new_tokens: int
    extra_body: dict[str, Any] = field(default_factory=dict)
    with_tools: bool = False
    """The env is known to offer tools, so the model's calls must be readable."""


@dataclass(frozen=True)
class EnvArguments(Settings):
    env: str
    """A name from `list_envs`, a Gymnasium id, or MODULE:ID for your own."""
    _: KW_ONLY
    env_settings: Mapping[str, Any] | None = None
    """Keywords for the env, such as {"split": "test"}."""


@dataclass(frozen=True, kw_only=True)
class RequestSettings(Settings):
    """How long to wait for a model's server, be it the agent's or the τ²-bench customer's."""

    timeout: float = 300.0
    """Seconds that one request to a server may take, to the last byte of its answer."""
    retries: int = 7
    """Retries after 429, 5xx or a time-out, with exponential backoff. The default waits out 2 min of 429."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0.001, timeout=self.timeout)
        require_at_least(0, retries=self.retries)


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Settings):
    prompt: StrPath = "chat"
    """chat, react, windowed, or a file with your own system text, examples, turn template and history."""


@dataclass(frozen=True, kw_only=True)
class InteractiveSettings(PromptSettings):
    task: str | None = None
    """A task's id. By default, one at random."""
    seed: int | None = None
    """Decides the task, if none is given."""


@dataclass(frozen=True, kw_only=True)
class PlaySettings(PriceSettings, RequestSettings, PromptSettings):
    """Which tasks are played, and how."""

    tasks: int | None = None
    """How many tasks to play, drawn by the seed. By default, all of the split or the task list."""
    task_list: TaskList | None = None
    """Play only the split's tasks that this file names, one id a line. In Python, also a list of ids."""
    seed: int = 0
    """Decides the tasks and, with the task and the repeat, all randomness in an episode."""
    temperature: float | None = None
    """A model's sampling temperature. By default 1 to collect, and 0 (greedy) to evaluate."""
    max_new_tokens: int = 512
    """The most tokens that a model may write in one turn, its reasoning included."""
    concurrency: int | None = None
    """Episodes in flight, and so a local model's batch size. By default 32, or fewer of a heavy env."""
    max_errors: int | None = None
    """Stop when more episodes than this have ended in an error. By default 10, and one more in every 20."""
    ray: str | None = None
    """Play on the Ray cluster at this address, such as auto or HOST:6379."""
    base_url: str | None = None
    """The server of openai:MODEL, such as http://localhost:8000/v1. The key is read from OPENAI_API_KEY."""
    extra_body: str | dict[str, Any] | None = None
    """More fields for its requests, as a JSON object such as {"top_p": 0.9}. A null removes one of ours."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(
            1, tasks=self.tasks, max_new_tokens=self.max_new_tokens, concurrency=self.concurrency
        )
        require_at_least(0, temperature=self.temperature, max_errors=self.max_errors)
        if self.ray is not None and not self.ray.strip():
            raise InputError("--ray is empty. Give an address such as auto or HOST:6379.")

    def sampling(self, default_temperature: float, with_tools: bool) -> Sampling:
        temperature = default_temperature if self.temperature is None else self.temperature
        return Sampling(
            temperature=temperature,
            max_new_tokens=self.max_new_tokens,
            extra_body=self._extra_fields(),
            with_tools=with_tools,
        )

    def _extra_fields(self) -> dict[str, Any]:
        given = self.extra_body
        try:
            fields = msgspec.json.decode(given) if isinstance(given, str) else given
        except msgspec.DecodeError as error:
            raise InputError(f"--extra-body is not JSON: {error}.") from None
        if not isinstance(fields, dict | None):
            raise InputError('--extra-body must be a JSON object, such as {"top_p": 0.9}.')
        return fields or {}


@dataclass(frozen=True, kw_only=True)
class CollectSettings(PlaySettings):
    group: int = 1
    """Episodes for each task."""
    until_successes: int | None = None
    """Try each task again until it has this many successes. Success rates leave the extra tries out."""
    max_tries: int | None = None
    """With --until-successes, the most episodes for one task. By default, 7 extra for each success wanted."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, group=self.group, until_successes=self.until_successes, max_tries=self.max_tries)
        if self.max_tries and not self.until_successes:
            raise InputError("--max-tries needs --until-successes. For a fixed number of tries, use --group.")
        if self.tries.most < self.tries.least:
            flag = "--group" if self.group == self.tries.least else "--until-successes"
            raise InputError(f"--max-tries is {self.max_tries}, fewer than {flag} {self.tries.least}.")

    @property
    def tries(self) -> Tries:
        wanted = self.until_successes or 0
        least = max(self.group, wanted)
        return Tries(least, self.max_tries or least + _EXTRA_TRIES_A_SUCCESS * wanted, wanted)


@dataclass(frozen=True, kw_only=True)
class EvalSettings(PageSettings, PlaySettings):
    repeats: int = 1
    """Episodes for each task: the k of pass^k."""
    out: StrPath | None = None
    """A store to save the episodes in. Rerunning resumes from it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, repeats=self.repeats)


@dataclass(frozen=True, kw_only=True)
class FetchSettings(Settings):
    full: bool = False
    """Download WebShop's 1.18 million products (5.7 GB) rather than its 1,000."""
    data_dir: StrPath | None = None
    """Where to put it. By default, where the env looks: ALFWORLD_DATA, APPWORLD_ROOT, or under COPE_HOME."""
    overwrite: bool = False
    """Replace files that are already there and differ."""
