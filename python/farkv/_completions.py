"""Batches that are submitted, and collected later through a descriptor."""

import itertools
import select
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from farkv._client import Client
from farkv._native import Call, Pending, WakeupFd
from farkv._types import Time
from farkv.errors import FarKVError


@dataclass(frozen=True, slots=True)
class Completion:
    """A batch that has ended. Each call that failed has its exception in place of a result."""

    number: int
    results: list[Any]
    seconds: float


class _Batch(NamedTuple):
    pending: Pending[list[Any]]
    calls: int
    began: float


class CompletionQueue:
    """Runs batches on the client's own threads. Any threads may use it, but no child of a fork.

    Its descriptor is readable when there is something to collect, and now and then when there is
    not. A caller may read it as an eventfd, and need not.
    """

    def __init__(self, client: Client) -> None:
        self._connection, self._lock = client._connection, threading.Lock()
        self._wakeup = WakeupFd(always_rings=True)
        self._numbers = itertools.count()
        self._running: dict[int, _Batch] = {}
        self._ended: list[Completion] = []

    def fileno(self) -> int:
        return self._wakeup.fileno()

    def wake(self) -> None:
        """Makes the descriptor readable."""
        self._wakeup.ring()

    def __len__(self) -> int:
        """How many batches have not been collected."""
        return len(self._running) + len(self._ended)

    def submit(self, calls: Iterable[Call[Any]], *, timeout: Time | None = None) -> int:
        """Starts a batch, and returns its number. Leave its buffers alone until it is collected."""
        calls, began = list(calls), time.monotonic()
        pending = self._connection.submit(calls, timeout)
        with self._lock:
            number = next(self._numbers)
            self._running[number] = _Batch(pending, len(calls), began)
            if self._poll(number, 0):
                self.wake()
        return number

    def collect(self, timeout: float | None = 0) -> list[Completion]:
        """The batches that have ended. If there are only others, it waits so long for one."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            with self._lock:
                for number, ago in self._wakeup.take():
                    self._poll(number, ago)
                ended, self._ended = self._ended, []
            left = 1 if deadline is None else deadline - time.monotonic()
            if ended or not self._running or left <= 0:
                return ended
            poll = select.poll()
            poll.register(self, select.POLLIN)
            # Another thread may collect what this one waits for, and leave the descriptor silent.
            poll.poll(1000 * min(left, 0.1))

    def _poll(self, number: int, ago: float) -> bool:
        """Says whether the batch has ended."""
        if (batch := self._running.get(number)) is None:
            return False
        try:
            if (ready := batch.pending.poll(self._wakeup, number)) is None:
                return False
        except FarKVError as error:
            ready = ([error] * batch.calls,)
        del self._running[number]
        self._ended.append(Completion(number, ready[0], time.monotonic() - ago - batch.began))
        return True

    def close(self) -> None:
        """Waits for the batches under way, and discards their results."""
        while self:
            self.collect(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
