"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal, Self, overload

from farkv._loop import finish
from farkv._native import Call, Connection, Metadata, Registration
from farkv._shared import Connected, T, in_lists, memory_at, parse_stats, unwrap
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

    async def _perform(self, calls: list[Call[T]], timeout: Time | None) -> list[T | Exception]:
        return await finish((await self._connected()).submit(calls, timeout))

    async def _one(self, call: Call[T], timeout: Time | None) -> T:
        return unwrap((await self._perform([call], timeout))[0])

    async def get(self, key: Key, *, timeout: Time | None = None) -> bytes | None:
        return await self._one(Call.get(key), timeout)

    async def get_versioned(
        self, key: Key, *, timeout: Time | None = None
    ) -> tuple[bytes, int] | None:
        return await self._one(Call.get_versioned(key), timeout)

    async def get_into(
        self, key: Key, buffer: Buffers, *, timeout: Time | None = None
    ) -> int | None:
        return await self._one(Call.get_into(key, buffer), timeout)

    async def get_range(
        self, key: Key, start: int, end: int | None = None, *, timeout: Time | None = None
    ) -> bytes | None:
        return await self._one(Call.get_range(key, start, end), timeout)

    async def get_range_into(
        self, key: Key, start: int, buffer: Buffers, *, timeout: Time | None = None
    ) -> int | None:
        return await self._one(Call.get_range_into(key, start, buffer), timeout)

    async def touch(self, key: Key, *, timeout: Time | None = None) -> bool:
        return await self._one(Call.touch(key), timeout)

    async def contains(self, key: Key, *, timeout: Time | None = None) -> bool:
        return await self._one(Call.contains(key), timeout)

    async def metadata(self, key: Key, *, timeout: Time | None = None) -> Metadata | None:
        return await self._one(Call.metadata(key), timeout)

    async def put(
        self, key: Key, value: Buffers, *, ttl: Time | None = None, timeout: Time | None = None
    ) -> int:
        return await self._one(Call.put(key, value, ttl=ttl), timeout)

    async def put_if_absent(
        self,
        key: Key,
        value: Buffers,
        *,
        ttl: Time | None = None,
        touch: bool = False,
        timeout: Time | None = None,
    ) -> int | None:
        return await self._one(Call.put_if_absent(key, value, ttl=ttl, touch=touch), timeout)

    async def compare_and_swap(
        self,
        key: Key,
        version: int,
        value: Buffers,
        *,
        ttl: Time | None = None,
        timeout: Time | None = None,
    ) -> int | None:
        return await self._one(Call.compare_and_swap(key, version, value, ttl=ttl), timeout)

    async def delete(
        self, key: Key, *, version: int | None = None, timeout: Time | None = None
    ) -> bool:
        return await self._one(Call.delete(key, version=version), timeout)

    async def increment(
        self, key: Key, by: int = 1, *, ttl: Time | None = None, timeout: Time | None = None
    ) -> int:
        return await self._one(Call.increment(key, by, ttl=ttl), timeout)

    async def increment_within(
        self, key: Key, by: int, window: Time, *, timeout: Time | None = None
    ) -> int:
        return await self._one(Call.increment_within(key, by, window), timeout)

    async def expire(self, key: Key, ttl: Time | None, *, timeout: Time | None = None) -> bool:
        return await self._one(Call.expire(key, ttl), timeout)

    @overload
    async def batch(
        self,
        calls: Iterable[Call[T]],
        *,
        return_exceptions: Literal[False] = False,
        timeout: Time | None = None,
    ) -> list[T]: ...
    @overload
    async def batch(
        self, calls: Iterable[Call[T]], *, return_exceptions: bool, timeout: Time | None = None
    ) -> list[T | Exception]: ...
    async def batch(
        self,
        calls: Iterable[Call[Any]],
        *,
        return_exceptions: bool = False,
        timeout: Time | None = None,
    ) -> list[Any]:
        results = await self._perform(list(calls), timeout)
        return results if return_exceptions else [unwrap(result) for result in results]

    async def count_leading(
        self, keys: Iterable[Key], *, touch: bool = False, timeout: Time | None = None
    ) -> int:
        count = 0
        for some in in_lists(keys):
            found = await finish(
                (await self._connected()).submit_count_leading(some, touch, timeout)
            )
            count += found
            if found < len(some):
                break
        return count

    async def scan(self, prefix: Key = b"", *, timeout: Time | None = None) -> AsyncIterator[bytes]:
        keys = (await self._connected()).scan(prefix, timeout)
        while some := await in_thread(keys.more):
            for key in some:
                yield unwrap(key)

    async def delete_prefix(self, prefix: Key, *, timeout: Time | None = None) -> int:
        return await in_thread(lambda: self._connection.delete_prefix(prefix, timeout))

    async def clear(self, *, timeout: Time | None = None) -> int:
        return await in_thread(lambda: self._connection.clear(timeout))

    async def register(self, buffer: Buffer, *, timeout: Time | None = None) -> Registration:
        return await in_thread(lambda: self._connection.register(buffer, timeout))

    async def register_pointer(
        self, address: int, size: int, *, timeout: Time | None = None
    ) -> Registration:
        return await self.register(memory_at(address, size), timeout=timeout)

    async def stats(self, *, details: bool = False, timeout: Time | None = None) -> dict[str, Any]:
        return parse_stats(await in_thread(lambda: self._connection.stats(timeout)), details)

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
