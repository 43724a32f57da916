"""Runs an engine's tasks in the background, with no thread in Python."""

import itertools
import threading
from typing import Generic, TypeVar

from farkv._completions import CompletionQueue
from farkv._engines.cache import Cache, Outcome
from farkv._engines.tasks import Task

# An engine never asks for the tasks of a request that it has given up.
_MOST_UNCLAIMED = 4096

T = TypeVar("T")


class TaskQueue(Generic[T]):
    """Its descriptor is readable when a task may have ended. Each task comes back with its context."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._batches = cache, CompletionQueue(cache.client)
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._running: dict[int, tuple[int, Task, T]] = {}
        self._ended: dict[int, tuple[Outcome, T]] = {}
        self._announced: set[int] = set()
        cache.before_closing(self.drain)

    def fileno(self) -> int:
        return self._batches.fileno()

    def __len__(self) -> int:
        return len(self._running) + len(self._ended)

    def submit(self, task: Task, context: T) -> int:
        with self._lock:
            number = next(self._numbers)
            with self._cache.guard():
                if calls := self._cache.calls(task):
                    self._running[self._batches.submit(calls)] = number, task, context
                    return number
            self._ended[number] = self._cache.conclude(task, [], 0), context
            self._batches.wake()
            return number

    def _gather(self, timeout: float | None) -> None:
        for batch in self._batches.collect(timeout):
            number, task, context = self._running.pop(batch.number)
            self._ended[number] = self._cache.conclude(task, batch.results, batch.seconds), context

    def pop(self, number: int) -> tuple[Outcome, T] | None:
        """The outcome of one task, once, if it has ended."""
        with self._lock:
            self._gather(0)
            found = self._ended.pop(number, None)
            # That has silenced the descriptor, and the caller may already have asked for the others.
            if self._ended.keys() - self._announced:
                self._batches.wake()
            while len(self._ended) > _MOST_UNCLAIMED:
                del self._ended[next(iter(self._ended))]
            self._announced = set(self._ended)
            return found

    def pop_all(self) -> dict[int, tuple[Outcome, T]]:
        with self._lock:
            self._gather(0)
            ended, self._ended = self._ended, {}
            return ended

    def drain(self) -> None:
        """Waits until every task has ended, and so has let go of its memory."""
        with self._lock:
            while self._running:
                self._gather(None)
