"""The blocking client."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self, overload

from farkv._native import Call, Metadata, Registration
from farkv._shared import Connected, T, in_lists, memory_at, parse_stats, unwrap
from farkv._types import Buffer, Buffers, Key, Time


class Client(Connected):
    """A connection to a node at HOST:PORT, or a cluster at etcd://HOST:PORT/NAME, for any threads.

    Every call is linearizable, ends within its own `timeout` or else the client's, and waits
    without the GIL. A str key is its UTF-8 bytes. Times are seconds or a timedelta. After a fork,
    the child's first call makes a connection of its own, and so does that of a pickled copy.

    With `fail_fast=True` it starts without its store and connects in the background. While a node
    is known to be down, calls that need it raise UnavailableError at once.

    Ctrl-C ends a call that waits. A write may then have been applied.
    """

    def _start(self) -> None:
        self._connection.transport()

    def _one(self, call: Call[T], timeout: Time | None) -> T:
        return unwrap(self._connection.perform((call,), timeout)[0])

    def get(self, key: Key, *, timeout: Time | None = None) -> bytes | None:
        """The key's value, or None if it is absent."""
        return self._connection.get(key, timeout)

    def get_versioned(self, key: Key, *, timeout: Time | None = None) -> tuple[bytes, int] | None:
        """The key's value and its version, or None if it is absent."""
        return self._one(Call.get_versioned(key), timeout)

    def get_into(self, key: Key, buffer: Buffers, *, timeout: Time | None = None) -> int | None:
        """Reads the value into a buffer or tensor, or over a list of them, and returns its length.

        None if the key is absent. Once this has ended, in any way, nothing writes to the buffer.
        """
        return self._one(Call.get_into(key, buffer), timeout)

    def get_range(
        self, key: Key, start: int, end: int | None = None, *, timeout: Time | None = None
    ) -> bytes | None:
        """What `value[start:end]` would be, or None if the key is absent. Neither is negative."""
        return self._one(Call.get_range(key, start, end), timeout)

    def get_range_into(
        self, key: Key, start: int, buffer: Buffers, *, timeout: Time | None = None
    ) -> int | None:
        """Like `get_into`, for as many bytes from `start` on as the buffer holds."""
        return self._one(Call.get_range_into(key, start, buffer), timeout)

    def touch(self, key: Key, *, timeout: Time | None = None) -> bool:
        """Like `contains`. A cache then keeps the key while a tenth of its size is written."""
        return self._one(Call.touch(key), timeout)

    def contains(self, key: Key, *, timeout: Time | None = None) -> bool:
        """Whether the key is present. It reads no value."""
        return self._one(Call.contains(key), timeout)

    def metadata(self, key: Key, *, timeout: Time | None = None) -> Metadata | None:
        """The key's version, length and time to live, or None. It reads no value."""
        return self._one(Call.metadata(key), timeout)

    def put(
        self, key: Key, value: Buffers, *, ttl: Time | None = None, timeout: Time | None = None
    ) -> int:
        """Stores a buffer or tensor, or a list of them as one value, and returns its version.

        The value must not change until this has ended.
        """
        return self._one(Call.put(key, value, ttl=ttl), timeout)

    def put_if_absent(
        self,
        key: Key,
        value: Buffers,
        *,
        ttl: Time | None = None,
        touch: bool = False,
        timeout: Time | None = None,
    ) -> int | None:
        """Stores the value if the key is absent. Returns its version, or else None.

        With `touch`, a key that is present is touched.
        """
        return self._one(Call.put_if_absent(key, value, ttl=ttl, touch=touch), timeout)

    def compare_and_swap(
        self,
        key: Key,
        version: int,
        value: Buffers,
        *,
        ttl: Time | None = None,
        timeout: Time | None = None,
    ) -> int | None:
        """Stores the value if the key has this version. Returns the new one, or else None."""
        return self._one(Call.compare_and_swap(key, version, value, ttl=ttl), timeout)

    def delete(self, key: Key, *, version: int | None = None, timeout: Time | None = None) -> bool:
        """Deletes the key, if it has this version or none is given. Says whether it did."""
        return self._one(Call.delete(key, version=version), timeout)

    def increment(
        self, key: Key, by: int = 1, *, ttl: Time | None = None, timeout: Time | None = None
    ) -> int:
        """Adds to decimal text, and returns the sum. With no `ttl`, the key keeps its expiry."""
        return self._one(Call.increment(key, by, ttl=ttl), timeout)

    def increment_within(
        self, key: Key, by: int, window: Time, *, timeout: Time | None = None
    ) -> int:
        """Like `increment`, but the count starts again each `window`, from its first increment."""
        return self._one(Call.increment_within(key, by, window), timeout)

    def expire(self, key: Key, ttl: Time | None, *, timeout: Time | None = None) -> bool:
        """Gives the key a new time to live, or None for ever. Says whether it was present."""
        return self._one(Call.expire(key, ttl), timeout)

    @overload
    def batch(
        self,
        calls: Iterable[Call[T]],
        *,
        return_exceptions: Literal[False] = False,
        timeout: Time | None = None,
    ) -> list[T]: ...
    @overload
    def batch(
        self, calls: Iterable[Call[T]], *, return_exceptions: bool, timeout: Time | None = None
    ) -> list[T | Exception]: ...
    def batch(
        self,
        calls: Iterable[Call[Any]],
        *,
        return_exceptions: bool = False,
        timeout: Time | None = None,
    ) -> list[Any]:
        """Carries out many calls in about the round trips of one, and returns their results.

        It is not atomic, but calls on one key take effect in order. All are tried. The first
        failure is then raised, or with `return_exceptions` each stands in place of its result.
        """
        results = self._connection.perform(list(calls), timeout)
        return results if return_exceptions else [unwrap(result) for result in results]

    def count_leading(
        self, keys: Iterable[Key], *, touch: bool = False, timeout: Time | None = None
    ) -> int:
        """How many keys are present before the first that is not. `touch` touches those."""
        count = 0
        for some in in_lists(keys):
            found = self._connection.count_leading(some, touch, timeout)
            count += found
            if found < len(some):
                break
        return count

    def scan(self, prefix: Key = b"", *, timeout: Time | None = None) -> Iterator[bytes]:
        """The keys with a prefix, in no order. Each that is present throughout comes once."""
        keys = self._connection.scan(prefix, timeout)
        while some := keys.more():
            yield from map(unwrap, some)

    def delete_prefix(self, prefix: Key, *, timeout: Time | None = None) -> int:
        """Deletes the keys with a prefix, which cannot be empty, and says how many.

        It is not atomic, and a key that is written meanwhile may stay. If it fails, call it again.
        It raises CorruptError, after deleting the rest, if damage has made some key unreadable.
        """
        return self._connection.delete_prefix(prefix, timeout)

    def clear(self, *, timeout: Time | None = None) -> int:
        """Deletes every key, in the way of `delete_prefix`, and says how many."""
        return self._connection.clear(timeout)

    def register(self, buffer: Buffer, *, timeout: Time | None = None) -> Registration:
        """Pins a buffer for the card, for as long as what this returns is kept.

        On rdma, values of 4 KiB or more then go to and from any part of it with no copy.
        """
        return self._connection.register(buffer, timeout)

    def register_pointer(
        self, address: int, size: int, *, timeout: Time | None = None
    ) -> Registration:
        """Like `register`, for memory that Python has no object for.

        Nothing checks the address. The memory must last until the registration is closed and
        every call on it has ended.
        """
        return self.register(memory_at(address, size), timeout=timeout)

    def stats(self, *, details: bool = False, timeout: Time | None = None) -> dict[str, Any]:
        """The numbers of `kv stats`, such as keys, bytes and hit rate. It reads the whole index.

        `details` adds the entries that are not numbers: `version`, `formats`, `when_full`, and
        None for each figure that is not known.
        """
        return parse_stats(self._connection.stats(timeout), details)

    def close(self) -> None:
        """Leaves the node. Calls under way on other threads finish first."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, error: object = None, *_: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._connection.abandon()
        self.close()
