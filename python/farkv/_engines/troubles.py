"""Logs one line when a trouble begins, and one when it is over."""

import logging
import threading
import time

log = logging.getLogger("farkv")

# With one node of a cluster down, some batches fail and others do not. That is one trouble.
_QUIET_SECONDS = 10


class Troubles:
    def __init__(self, server: str) -> None:
        self._server, self._lock = server, threading.Lock()
        self._last_seen: dict[str, float] = {}

    def note(self, trouble: str, cause: object, *, traces: bool = False) -> None:
        with self._lock:
            is_new = trouble not in self._last_seen
            self._last_seen[trouble] = time.monotonic()
        if is_new:
            log.warning("FarKV at %s: %s (%r)", self._server, trouble, cause, exc_info=traces)

    def note_absence(self, trouble: str) -> None:
        with self._lock:
            is_over = trouble in self._last_seen and not self.is_recent(trouble, _QUIET_SECONDS)
            if is_over:
                del self._last_seen[trouble]
        if is_over:
            log.info("FarKV at %s: this is over: %s", self._server, trouble)

    def is_recent(self, trouble: str, seconds: float) -> bool:
        return time.monotonic() - self._last_seen.get(trouble, -float("inf")) < seconds
