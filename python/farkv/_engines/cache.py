"""A store as an engine's cache: whatever goes wrong is a miss, and nothing raises once it has started."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

from farkv._client import Client
from farkv._completions import CompletionQueue
from farkv._engines.settings import Settings
from farkv._engines.tasks import Task
from farkv._engines.troubles import Troubles
from farkv._native import Call
from farkv._node import Node
from farkv._shared import memory_at
from farkv._types import Buffer
from farkv.errors import FarKVError, FullError

_DOWN = "calls fail, so look-ups miss and stores are dropped until they work again"
_FULL = "the store is full and does not evict, so stores are dropped"
_UNFIT = "a block is corrupt or has the wrong size, so it is a miss and is deleted"
_UNEXPECTED = "the engine asked for something that the adapter cannot do, so that is a miss"
_UNPINNED = "the engine's memory could not be registered, so rdma copies it"
# A refusal can take a node some work, so after one no block is offered for this long.
_FULL_PAUSE_SECONDS = 1


class Outcome(NamedTuple):
    """For each key, whether it was found, loaded or is now stored, and how many bytes moved."""

    successes: list[bool]
    moved: list[int]
    seconds: float


class Cache:
    def __init__(self, engine: str, settings: Mapping[str, Any]) -> None:
        """Raises for a mistake in the settings, and not for a store that is absent."""
        it = Settings.read(settings)
        self._root = "".join(f"{quote(part, safe='')}/" for part in (it.namespace, engine) if part)
        self._troubles, self.is_healthy = Troubles(it.server), True
        with ExitStack() as stack:
            if it.node is not None:
                stack.enter_context(Node(**it.node))
            self.client = stack.enter_context(Client(it.server, fail_fast=True, **it.client))
            self._unwatched = stack.enter_context(CompletionQueue(self.client))
            self._resources = stack.pop_all()

    def prefix(self, model: str, *traits: object) -> str:
        """The start of the keys of one model's blocks. Traits are all else that sets blocks apart."""
        digest = hashlib.sha256(repr(traits).encode()).hexdigest()[:24]
        return f"{self._model_prefix(model)}{digest}/"

    def _model_prefix(self, model: str) -> str:
        return f"{self._root}{quote(model, safe='')}/"

    def register(self, address: int, size: int) -> Buffer:
        """Pins the engine's memory until the cache is closed, and returns it as a buffer."""
        try:
            return self._resources.enter_context(self.client.register_pointer(address, size))
        except FarKVError as error:
            self._troubles.note(_UNPINNED, error)
            return memory_at(address, size)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Keeps any exception from the engine, whose thread it might end."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self._note(error)

    def _note(self, error: Exception) -> None:
        if isinstance(error, FarKVError):
            self._troubles.note(_FULL if isinstance(error, FullError) else _DOWN, error)
        else:
            self._troubles.note(_UNEXPECTED, error, traces=True)

    def calls(self, task: Task) -> Sequence[Call[Any]]:
        """None, if the task is dropped."""
        is_dropped = task.kind == "store" and self._troubles.is_recent(_FULL, _FULL_PAUSE_SECONDS)
        return [] if is_dropped else task.calls()

    def conclude(self, task: Task, results: Sequence[object], seconds: float) -> Outcome:
        """What a task came to. With no results, all of it has failed."""
        if not results:
            return Outcome([False] * len(task.keys), [0] * len(task.keys), seconds)
        verdicts = [task.judge(index, it) for index, it in enumerate(results)]
        pairs = zip(results, verdicts, strict=True)
        errors = {type(it): it for it, how in pairs if isinstance(it, Exception) and how != "unfit"}
        for error in errors.values():
            self._note(error)
        self.is_healthy = errors.keys() <= {FullError}
        if self.is_healthy:
            self._troubles.note_absence(_DOWN)
        if task.kind == "store" and not errors and "moved" in verdicts:
            self._troubles.note_absence(_FULL)
        # Left in place, an unfit block would keep a sound one from ever being stored.
        if unfit := [key for key, it in zip(task.keys, verdicts, strict=True) if it == "unfit"]:
            self._troubles.note(_UNFIT, unfit[0])
            self.send([Call.delete(key) for key in unfit])
        moved = [task.size(index) if it == "moved" else 0 for index, it in enumerate(verdicts)]
        return Outcome([it in ("done", "moved") for it in verdicts], moved, seconds)

    def run(self, task: Task) -> Outcome:
        """Carries a task out on this thread."""
        began, results = time.monotonic(), []
        with self.guard():
            results = self.client.batch(self.calls(task), return_exceptions=True)
        return self.conclude(task, results, time.monotonic() - began)

    def send(self, calls: Sequence[Call[Any]]) -> None:
        """Makes calls whose results nobody waits for."""
        with self.guard():
            self._unwatched.collect()
            self._unwatched.submit(calls)

    def clear(self, model: str) -> bool:
        """Deletes a model's blocks, of every rank and layout. Says whether it could."""
        with self.guard():
            self.client.delete_prefix(self._model_prefix(model))
            return True
        return False

    def before_closing(self, step: Callable[[], None]) -> None:
        self._resources.callback(step)

    def close(self) -> None:
        with self.guard():
            self._resources.close()
