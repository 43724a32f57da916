"""What the blocking and the asyncio client have in common."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from farkv._native import Call, Connection
from farkv._types import Key, Path, Time, Transport

T = TypeVar("T")

# As many calls as one round trip carries.
WINDOW = 64


class Connected:
    def __init__(
        self,
        address: str = "127.0.0.1:7420",
        *,
        transport: Transport = "auto",
        timeout: Time = 5.0,
        lanes: int = 1,
        cache_bytes: int | None = None,
        token: str | None = None,
        token_file: Path | None = None,
        tls_ca: Path | None = None,
    ) -> None:
        self._connection = Connection(
            address, transport, timeout, lanes, cache_bytes, token, token_file, tls_ca
        )
        self._start()

    def _start(self) -> None:
        """Does what a kind of client does as it is made."""

    @property
    def transport(self) -> str:
        """The transport in use: "rdma", "shm" or "tcp"."""
        return self._connection.transport()

    def metrics(self) -> dict[str, Any]:
        """This client's calls and their times, by operation, transport and outcome."""
        figures: dict[str, Any] = json.loads(self._connection.metrics())
        return figures


def unwrap(result: T | Exception) -> T:
    if isinstance(result, Exception):
        raise result
    return result


def presence_checks(keys: Iterable[Key]) -> Iterator[list[Call[bool]]]:
    """A window of `contains` calls at a time."""
    if isinstance(keys, str | bytes | bytearray):
        raise TypeError("expected several keys, not one")
    calls = map(Call.contains, keys)
    while window := list(islice(calls, WINDOW)):
        yield window
