"""Runs an engine's tasks in the background, with no thread in Python."""

import itertools
import threading
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from farkv._completions import Completion, CompletionQueue
from farkv._engines.cache import Cache, Outcome
from farkv._engines.tasks import Task

# An engine never asks for the tasks of a request that it has given up.
_MOST_UNCLAIMED = 4096
# One thread copies and checks a batch. So a long task goes as several, each of at least so many bytes.
_LEAST_BATCH_BYTES, _MOST_BATCHES = 4 << 20, 4

T = TypeVar("T")


@dataclass
class _Running(Generic[T]):
    number: int
    task: Task
    context: T
    # By the number of each of its batches, in order: what that came to, once it has ended.
    batches: dict[int, Completion | None] = field(default_factory=dict)


class TaskQueue(Generic[T]):
    """Its descriptor is readable when a task may have ended. Each task comes back with its context."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._batches = cache, CompletionQueue(cache.client)
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._running: dict[int, _Running[T]] = {}
        self._ended: dict[int, tuple[Outcome, T]] = {}
        self._announced: set[int] = set()
        self._rings_left = 0
        cache.before_closing(self.drain)

    def fileno(self) -> int:
        return self._batches.fileno()

    def __len__(self) -> int:
        return len({it.number for it in self._running.values()}) + len(self._ended)

    def submit(self, task: Task, context: T) -> int:
        with self._lock:
            running = _Running(next(self._numbers), task, context)
            with self._cache.guard():
                calls = self._cache.calls(task)
                count = min(_MOST_BATCHES, task.total_bytes() // _LEAST_BATCH_BYTES) or 1
                step = -(-len(calls) // count) or 1
                for start in range(0, len(calls), step):
                    batch = self._batches.submit(calls[start : start + step])
                    self._running[batch], running.batches[batch] = running, None
            if not running.batches:
                self._end(running, [])
                self._batches.wake()
            return running.number

    def _end(self, running: _Running[T], batches: list[Completion]) -> None:
        results = [it for batch in batches for it in batch.results]
        # If a later batch could not be submitted, all of the task has failed.
        results = results if len(results) == len(running.task.keys) else []
        seconds = max((it.seconds for it in batches), default=0)
        outcome = self._cache.conclude(running.task, results, seconds)
        self._ended[running.number] = outcome, running.context

    def _gather(self, timeout: float | None) -> None:
        for batch in self._batches.collect(timeout):
            running = self._running.pop(batch.number)
            running.batches[batch.number] = batch
            if len(ended := [it for it in running.batches.values() if it]) == len(running.batches):
                self._end(running, ended)

    def pop(self, number: int) -> tuple[Outcome, T] | None:
        """The outcome of one task, once, if it has ended."""
        with self._lock:
            self._gather(0)
            found = self._ended.pop(number, None)
            # Each call silences the descriptor, and the caller may already have asked for a task that
            # has ended since. So it rings for as many calls as the caller has tasks to ask for.
            if self._ended.keys() - self._announced:
                self._rings_left = len(self)
            if self._ended and self._rings_left:
                self._rings_left -= 1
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
