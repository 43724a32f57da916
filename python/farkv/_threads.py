"""Runs a blocking native call on a thread, and ends it when its task is cancelled."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


async def in_thread(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, whose call would go on, and hold up the end of `asyncio.run`."""
    cancelled = threading.Event()

    def run() -> T:
        _cancelled.set(cancelled)
        return call()

    try:
        return await asyncio.to_thread(run)
    finally:
        cancelled.set()


def check_cancelled() -> bool:
    """Called by a native call that waits. Says whether a signal or a cancellation can end it."""
    if (cancelled := _cancelled.get()) is None:
        return threading.get_ident() == threading.main_thread().ident
    if cancelled.is_set():
        raise asyncio.CancelledError
    return True
