"""Waits for native calls in an asyncio loop."""

import asyncio
from itertools import count
from weakref import WeakKeyDictionary

from farkv._native import Pending, WakeupFd
from farkv._shared import T


class _Waiters:
    """One loop's tasks that wait for a call."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeup = WakeupFd(always_rings=False)
        self.tokens = count()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeup.fileno(), self._wake)

    def _wake(self) -> None:
        for token, _ in self.wakeup.take():
            future = self.futures.pop(token, None)
            if future is not None and not future.done():
                future.set_result(None)


_waiters: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = WeakKeyDictionary()


async def finish(pending: Pending[T]) -> T:
    """The result of a call. One that uses the caller's memory ends before a cancellation does."""
    loop = asyncio.get_running_loop()
    waiters = _waiters.get(loop) or _waiters.setdefault(loop, _Waiters(loop))
    token = next(waiters.tokens)
    cancelled: asyncio.CancelledError | None = None
    while (result := pending.poll(waiters.wakeup, token)) is None:
        future = waiters.futures[token] = loop.create_future()
        try:
            await future
        except asyncio.CancelledError as error:
            if pending.cancel():
                raise
            cancelled = error
        except GeneratorExit:
            pending.cancel()
            raise
        finally:
            waiters.futures.pop(token, None)
    if cancelled is not None:
        raise cancelled
    return result[0]
