"""The base class of every env: subclasses play a task, and this makes it a Gymnasium env."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, wraps
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np

from cope_data._util.errors import InputError, plural
from cope_data.episode import Episode
from cope_envs.prompts import Prompt
from cope_envs.spaces import AnyText


class Task(NamedTuple):
    """One of an env's tasks. Results are broken down, and datasets rebalanced, by `kind`."""

    id: str
    kind: str


class Outcome(NamedTuple):
    """What an action led to."""

    observation: str
    valid: bool = True
    """The action was understood."""
    done: bool = False
    success: bool = False
    score: float | None = None
    """Partial credit, 1.0 at best. By default, 1.0 for a success and otherwise 0.0."""


class Attempt(NamedTuple):
    """How one episode ended. `domain` and `task_id` are as `TextEnv.locate` gives them."""

    domain: str
    task_id: str
    repeat: int
    success: bool

    @classmethod
    def of(cls, episode: Episode, env_label: str) -> "Attempt":
        domain = episode.env.removeprefix(env_label).removeprefix("/")
        return cls(domain, str(episode.task_id), episode.repeat, bool(episode.success))


class TextEnv(gym.Env[str, str], ABC):
    """Implement `start` and `act`, and where the benchmark allows, `actions` and `expert`."""

    prompt: Prompt = Prompt()
    """Read after each reset, so `start` may set it for the task."""
    blocking: ClassVar[bool] = False
    """True if a step waits on another process or the network. Such envs step in threads."""
    eval_split: ClassVar[str | None] = None
    """The held-out `split` that `cope eval` asks for unless told otherwise."""
    training_settings: ClassVar[tuple[str, ...]] = ()
    """Settings that a recipe's evaluation does not inherit, such as one that makes up tasks."""
    has_tools: ClassVar[bool] = False
    """True if the prompt gains tools later, so that a model whose calls cannot be read is refused at once."""
    usual_concurrency: ClassVar[int] = 32
    """How many are kept live unless told otherwise. Lower it if each holds much memory."""
    caveat: str | None = None
    """Set if these settings give results that must not be compared with published ones, to say why."""
    _task_id_from_vector: str | None = None
    """The task that a reset starts when it is given none. `TaskVector` sets it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in {"actions", "expert"} & vars(cls).keys():
            setattr(cls, name, _only_after_reset(getattr(cls, name)))

    def __init__(self, tasks: Sequence[Task], max_steps: int) -> None:
        if type(max_steps) is not int or max_steps < 1:
            raise InputError(f"max_steps must be a whole number of at least 1, got {max_steps!r}.")
        if not tasks:
            raise InputError(f"{type(self).__name__} has no task with these settings.")
        if not isinstance(tasks[0].id, str):
            raise InputError(f"{type(self).__name__}'s task ids must be strings, got {tasks[0].id!r}.")
        self.tasks = tasks
        self.max_steps = max_steps
        self.observation_space = AnyText()
        self.action_space = AnyText()
        self._task: Task | None = None
        self._steps = 0
        self._rewarded = False

    @abstractmethod
    def start(self, task: Task) -> str:
        """Begin a task, and return the first observation. Draw any randomness from `self.np_random`."""

    @abstractmethod
    def act(self, action: str) -> Outcome:
        """Take an action, which may be any string. Raise only if the simulator itself is broken."""

    def actions(self) -> Sequence[str]:
        """The actions that are admissible now."""
        raise NotImplementedError(f"{type(self).__name__} cannot list its actions.")

    def expert(self) -> str:
        """A best next action."""
        raise NotImplementedError(f"{type(self).__name__} has no expert.")

    def describe_edition(self) -> str:
        """Which version or catalogue of the benchmark this is, in a few words for a result's heading."""
        return ""

    def data_version(self) -> str:
        """Changes when the data behind the task ids does, so that a store never mixes two editions."""
        return ""

    def incidental_settings(self) -> Collection[str]:
        """Settings that decide no result, such as an address. A store resumes after these have changed."""
        return ("data_dir",) if self.data_version() else ()

    def conditions(self) -> dict[str, Any]:
        """What else decides a result, recorded beside it. Asked before any reset.

        If `start` sets the prompt, give "prompt" a version of your own. Otherwise resuming resets each
        stored task, to see that its prompt is the same.
        """
        return {"prompt": self.prompt.version, "max_steps": self.max_steps}

    def locate(self, task: Task) -> tuple[str, str]:
        """A task's domain, where domains reuse ids, and its id there. Episodes are labelled with both."""
        return "", task.id

    @staticmethod
    def aggregates(attempts: Sequence[Attempt]) -> dict[str, float]:
        """The benchmark's own headline rates by name, where they are not the plain success rate."""
        return {}

    def find_task(self, task_id: str) -> Task | None:
        """The task with this id. Override it if `tasks` is too long to index."""
        return self._tasks_by_id.get(task_id)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Start the task `options["task_id"]`, or else its `TaskVector`'s, or else one drawn by the seed."""
        super().reset(seed=seed)
        task_id: Any = (options or {}).get("task_id")
        if np.ndim(task_id):
            raise InputError(
                "An env takes one task_id. For one for each member of a vector, wrap the vector in "
                "cope_envs.TaskVector."
            )
        if (task_id := self._task_id_from_vector if task_id is None else task_id) is None:
            task = self.tasks[int(self.np_random.integers(len(self.tasks)))]
        elif (found := self.find_task(str(task_id))) is not None:
            task = found
        else:
            raise InputError(
                f"{type(self).__name__} has no task {task_id!r} in this split. "
                f"It has {plural(len(self.tasks), 'task')}, such as {self.tasks[0].id!r}."
            )
        self._task, self._steps, self._rewarded = task, 0, False
        try:
            return self.start(task), {"task_id": task.id, "kind": task.kind}
        except BaseException:
            self._task = None  # or a step would go on with the episode before
            raise

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._task is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        if not isinstance(action, str):
            raise TypeError(f"Expected the action as a str, got {type(action).__name__}.")
        observation, valid, done, success, score = self.act(action)
        self._steps += 1
        reward = float(success and not self._rewarded)
        self._rewarded |= success
        terminated = done or success
        info = {
            "task_id": self._task.id,
            "kind": self._task.kind,
            "success": success,
            "score": float(success if score is None else score),
            "valid": valid,
        }
        return observation, reward, terminated, not terminated and self._steps >= self.max_steps, info

    @cached_property
    def _tasks_by_id(self) -> dict[str, Task]:
        return {task.id: task for task in self.tasks}


def _only_after_reset(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def guarded(env: TextEnv, *args: Any, **kwargs: Any) -> Any:
        if env._task is None:
            raise gym.error.ResetNeeded(f"Call reset() before {method.__name__}().")
        return method(env, *args, **kwargs)

    return guarded
