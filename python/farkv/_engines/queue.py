"""Runs an engine's tasks in the background, with no thread in Python."""

import itertools
import threading

from farkv._engines.cache import Cache, Outcome
from farkv._engines.tasks import Task


class TaskQueue:
    """Tasks that run in the background. Its descriptor is readable when one may have ended."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._batches = cache, cache.client.completion_queue()
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._running: dict[int, tuple[int, Task]] = {}
        self._ended: dict[int, Outcome] = {}
        cache.before_closing(self.drain)

    def fileno(self) -> int:
        return self._batches.fileno()

    def __len__(self) -> int:
        return len(self._running) + len(self._ended)

    def submit(self, task: Task) -> int:
        with self._lock:
            number = next(self._numbers)
            with self._cache.guard():
                if calls := self._cache.calls(task):
                    self._running[self._batches.submit(calls)] = number, task
                    return number
            self._ended[number] = self._cache.conclude(task, [], 0)
            self._batches.wake()
            return number

    def _gather(self, timeout: float | None) -> None:
        for batch in self._batches.collect(timeout):
            number, task = self._running.pop(batch.number)
            self._ended[number] = self._cache.conclude(task, batch.results, batch.seconds)

    def pop(self, number: int) -> Outcome | None:
        """The outcome of one task, once, if it has ended."""
        with self._lock:
            self._gather(0)
            outcome = self._ended.pop(number, None)
            # That has silenced the descriptor, and the caller may already have asked for these.
            if self._ended:
                self._batches.wake()
            return outcome

    def pop_all(self) -> dict[int, Outcome]:
        with self._lock:
            self._gather(0)
            ended, self._ended = self._ended, {}
            return ended

    def drain(self) -> None:
        """Waits until every task has ended, and so has let go of its memory."""
        with self._lock:
            while self._running:
                self._gather(None)
