"""The one rollout loop, for collecting, evaluating and training alike."""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any

from cope_data.episode import Episode
from cope_envs.policies.base import Policy
from cope_envs.policies.batching import BatchedPolicy
from cope_envs.rollout.context import RequestContext
from cope_envs.rollout.runner import EpisodeRunner
from cope_envs.specs import EnvSpec, EpisodeSpec

_MAX_UNCOLLECTED = 256


class RolloutPool:
    """Keeps `concurrency` episodes in flight. Its event loop has its own thread, so notebooks can use it."""

    def __init__(
        self, env: EnvSpec, policy: Policy, concurrency: int, requests: RequestContext | None = None
    ) -> None:
        self._concurrency = concurrency
        self._start_together = isinstance(policy, BatchedPolicy)
        self._loop = asyncio.new_event_loop()
        self._runner = EpisodeRunner(env, policy, requests or RequestContext(), self._loop)

    def play(
        self, plans: Sequence[EpisodeSpec], while_waiting: Callable[[], None] = lambda: None
    ) -> Generator[Episode, None, None]:
        """Yield each episode when it ends, and call `while_waiting` each second that none does.

        Closing the generator stops the episodes in flight.
        """
        # Bounded, or a fast env would keep the interpreter from a caller that is busy saving.
        ended: queue.Queue[Episode | None] = queue.Queue(_MAX_UNCOLLECTED)
        everything, thread = self._start(self._play_all(plans, ended.put), lambda: ended.put(None))
        try:
            while (episode := _next(ended, while_waiting)) is not None:
                yield episode
            everything.result()
        finally:
            self._loop.call_soon_threadsafe(everything.cancel)
            while thread.is_alive():  # it may be waiting for room in the queue
                with suppress(queue.Empty):
                    ended.get_nowait()
                thread.join(0.001)

    def close(self) -> None:
        """Close the envs and the policy."""
        closing, thread = self._start(self._runner.close(), lambda: None)
        thread.join()
        self._loop.close()
        closing.result()

    def _start(
        self, work: Coroutine[Any, Any, None], when_done: Callable[[], None]
    ) -> tuple[asyncio.Task[None], threading.Thread]:
        task = self._loop.create_task(work)
        task.add_done_callback(lambda _: when_done())
        thread = threading.Thread(
            target=lambda: self._loop.run_until_complete(asyncio.wait([task])), daemon=True
        )
        thread.start()
        return task, thread

    async def _play_all(self, plans: Sequence[EpisodeSpec], deliver: Callable[[Episode], None]) -> None:
        async def play_in_turn(remaining: Iterator[tuple[int, EpisodeSpec]]) -> None:
            for order, plan in remaining:
                deliver(await self._runner.play(order, plan))

        remaining = enumerate(plans)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in plans[: self._concurrency]:
                    group.create_task(play_in_turn(remaining))
                    if not self._start_together:
                        await asyncio.sleep(0)  # the first requests leave while later envs reset
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__


def _next(ended: queue.Queue[Episode | None], while_waiting: Callable[[], None]) -> Episode | None:
    while True:
        try:
            return ended.get(timeout=1)
        except queue.Empty:
            while_waiting()
