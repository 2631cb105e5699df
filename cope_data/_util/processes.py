"""`map` on several cores, for a caller that may have threads, or be a script with no `__main__` guard.

Not by multiprocessing: its `fork` can deadlock in the first, and its `spawn` reruns the second.
"""

import gc
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, cycle, islice
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, Self, TypeVar

from cope_data._util.progress import log

T = TypeVar("T")
R = TypeVar("R")

_TASKS_A_WORKER = 16  # so that it goes on while its results wait to be taken
_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class ProcessPool:
    """Up to `size` new interpreters, started on first use. They end with the block, or with this process."""

    def __init__(self, size: int) -> None:
        self._size = 0 if getattr(sys, "frozen", False) or not sys.executable else size
        self._workers: list[Popen[bytes]] = []
        self._busy: deque[Any] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_workers()

    def map(self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Start at once, and give the results in order. Without workers, this process computes them."""
        if self._busy:  # with an earlier call, whose results were not all taken
            self._end_workers()
        remaining = iter(tasks)
        sent = deque(islice(remaining, self._size * _TASKS_A_WORKER))
        with self._or_alone():
            while len(self._workers) < min(self._size, len(sent)):
                self._workers.append(_start_worker())
            for worker, task in zip(cycle(self._workers), sent, strict=False):
                self._send(worker, function, task)
        return self._results(function, sent, remaining)

    def _results(self, function: Callable[[T], R], sent: deque[T], remaining: Iterator[T]) -> Iterator[R]:
        with self._or_alone():
            while self._busy:
                result = pickle.load((worker := self._busy.popleft()).stdout)
                for task in islice(remaining, 1):
                    sent.append(task)
                    self._send(worker, function, task)
                sent.popleft()
                yield result
        yield from map(function, chain(sent, remaining))

    def _send(self, worker: Any, function: Callable[[T], R], task: T) -> None:
        pickle.dump((function, task), worker.stdin)
        worker.stdin.flush()
        self._busy.append(worker)

    @contextmanager
    def _or_alone(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            log.warning(f"A worker process was lost ({error}). Going on with one core, to the same result.")
            self._size = 0
            self._end_workers()

    def _end_workers(self) -> None:
        for worker in self._workers:
            with suppress(OSError), worker:
                worker.kill()
        self._workers.clear()
        self._busy.clear()


def _start_worker() -> Popen[bytes]:
    command = [sys.executable, "-S", "-P", "-c", _SERVE, *map(str, sys.path)]
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, pipesize=1 << 20)


def tune_allocation() -> None:
    """For a process of our own, which will make millions of objects and no cycles."""
    gc.set_threshold(100_000)
    bytes(30 << 20)  # once it has freed so large a block, glibc keeps the pages that it would ask for again


def serve() -> None:
    """A worker's life, which ends in an error as soon as its parent's end of a pipe closes."""
    tune_allocation()

    def send(result: bytes) -> None:
        results.write(result)
        results.flush()

    # Buffered, whatever PYTHONUNBUFFERED says.
    with os.fdopen(sys.stdout.fileno(), "wb") as results, ThreadPoolExecutor(1) as sender:
        while True:
            function, task = pickle.load(sys.stdin.buffer)
            sender.submit(send, pickle.dumps(function(task)))
