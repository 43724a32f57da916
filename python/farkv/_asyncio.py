"""The asyncio client."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal, Self, overload

from farkv._loop import finish
from farkv._native import Call, Connection, Metadata, Registration
from farkv._shared import Connected, T, presence_checks, unwrap
from farkv._threads import in_thread
from farkv._types import Buffer, Buffers, Key, Time


class AsyncClient(Connected):
    """The calls of `Client` as coroutines. It connects on `async with`, or at its first call.

    The calls of all tasks are gathered into batches. A call that is cancelled may still take
    effect. If it has a buffer to fill, or a value over 16 KiB, it ends before its task does, so
    the caller's memory is never in use after that.
    """

    _connecting: asyncio.Future[str] | None = None

    async def _connected(self) -> Connection:
        if not self._connection.is_connected():
            loop, attempt = asyncio.get_running_loop(), self._connecting
            if attempt is None or attempt.done() or attempt.get_loop() is not loop:
                attempt = self._connecting = loop.create_task(in_thread(self._connection.transport))
            await asyncio.shield(attempt)
        return self._connection

    async def _perform(self, calls: list[Call[T]]) -> list[T | Exception]:
        return await finish((await self._connected()).submit(calls))

    async def _one(self, call: Call[T]) -> T:
        return unwrap((await self._perform([call]))[0])

    async def get(self, key: Key) -> bytes | None:
        return await self._one(Call.get(key))

    async def get_versioned(self, key: Key) -> tuple[bytes, int] | None:
        return await self._one(Call.get_versioned(key))

    async def get_into(self, key: Key, buffer: Buffers) -> int | None:
        return await self._one(Call.get_into(key, buffer))

    async def contains(self, key: Key) -> bool:
        return await self._one(Call.contains(key))

    async def metadata(self, key: Key) -> Metadata | None:
        return await self._one(Call.metadata(key))

    async def put(self, key: Key, value: Buffers, *, ttl: Time | None = None) -> int:
        return await self._one(Call.put(key, value, ttl=ttl))

    async def put_if_absent(
        self, key: Key, value: Buffers, *, ttl: Time | None = None
    ) -> int | None:
        return await self._one(Call.put_if_absent(key, value, ttl=ttl))

    async def compare_and_swap(
        self, key: Key, version: int, value: Buffers, *, ttl: Time | None = None
    ) -> int | None:
        return await self._one(Call.compare_and_swap(key, version, value, ttl=ttl))

    async def delete(self, key: Key, *, version: int | None = None) -> bool:
        return await self._one(Call.delete(key, version=version))

    async def increment(self, key: Key, by: int = 1, *, ttl: Time | None = None) -> int:
        return await self._one(Call.increment(key, by, ttl=ttl))

    async def increment_within(self, key: Key, by: int, window: Time) -> int:
        return await self._one(Call.increment_within(key, by, window))

    async def expire(self, key: Key, ttl: Time | None) -> bool:
        return await self._one(Call.expire(key, ttl))

    @overload
    async def batch(
        self, calls: Iterable[Call[T]], *, return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    async def batch(
        self, calls: Iterable[Call[T]], *, return_exceptions: bool
    ) -> list[T | Exception]: ...
    async def batch(
        self, calls: Iterable[Call[Any]], *, return_exceptions: bool = False
    ) -> list[Any]:
        results = await self._perform(list(calls))
        return results if return_exceptions else [unwrap(result) for result in results]

    async def count_leading(self, keys: Iterable[Key]) -> int:
        count = 0
        for window in presence_checks(keys):
            found = await self.batch(window)
            if not all(found):
                return count + found.index(False)
            count += len(found)
        return count

    async def scan(self, prefix: Key = b"") -> AsyncIterator[bytes]:
        keys = (await self._connected()).scan(prefix)
        while some := await in_thread(keys.more):
            for key in some:
                yield unwrap(key)

    async def delete_prefix(self, prefix: Key) -> int:
        return await in_thread(lambda: self._connection.delete_prefix(prefix))

    async def clear(self) -> int:
        return await in_thread(self._connection.clear)

    async def register(self, buffer: Buffer) -> Registration:
        return await in_thread(lambda: self._connection.register(buffer))

    async def stats(self) -> dict[str, Any]:
        figures: dict[str, Any] = json.loads(await in_thread(self._connection.stats))
        return figures

    async def close(self) -> None:
        await in_thread(self._connection.close)

    async def __aenter__(self) -> Self:
        await self._connected()
        return self

    async def __aexit__(self, kind: object = None, error: object = None, *_: object) -> None:
        # `asyncio.run` turns Ctrl-C into a cancellation.
        if isinstance(error, KeyboardInterrupt | asyncio.CancelledError):
            await in_thread(self._connection.abandon)
        await self.close()
