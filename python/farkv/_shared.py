"""What the blocking and the asyncio client have in common."""

import ctypes
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from farkv._native import Connection
from farkv._types import Key, Path, Time, Transport

T = TypeVar("T")

# The most keys that `count_leading` takes from its iterable at once.
_MOST_KEYS = 8192

_NOT_PICKLED = {"_connection", "_connecting"}


class Connected:
    def __init__(
        self,
        address: str = "127.0.0.1:7420",
        *,
        transport: Transport = "auto",
        timeout: Time = 5.0,
        fail_fast: bool | None = None,
        lanes: int = 1,
        cache_bytes: int | str | None = None,
        token: str | None = None,
        token_file: Path | None = None,
        tls_ca: Path | None = None,
        rdma_device: str | None = None,
        rdma_interface: str | None = None,
        rdma_gid: int | str | None = None,
        rdma_mtu: int | None = None,
        rdma_partition_key: int | None = None,
        rdma_service_level: int | None = None,
        rdma_traffic_class: int | None = None,
        time_one_in: int | None = None,
        etcd_ca: Path | None = None,
        etcd_cert: Path | None = None,
        etcd_key: Path | None = None,
        etcd_user: str | None = None,
        etcd_password_file: Path | None = None,
    ) -> None:
        self._settings = settings_of(locals())
        self._address = self._settings.pop("address")
        self._connection = Connection(address, self._settings)
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        """A client is pickled as its settings. A `token` is among them, and a file is its path."""
        return {name: it for name, it in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The copy connects at its first call, so unpickling neither waits nor needs the node."""
        vars(self).update(state)
        self._settings.setdefault("fail_fast", None)
        self._connection = Connection(self._address, self._settings)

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


def settings_of(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments by name, from its `locals()`."""
    return {name: it for name, it in arguments.items() if name != "self"}


def unwrap(result: T | Exception) -> T:
    if isinstance(result, Exception):
        raise result
    return result


def in_lists(keys: Iterable[Key]) -> Iterator[list[Key]]:
    if isinstance(keys, str | bytes | bytearray):
        raise TypeError("expected several keys, not one")
    rest = iter(keys)
    while some := list(islice(rest, _MOST_KEYS)):
        yield some


def memory_at(address: int, size: int) -> memoryview:
    if address <= 0 or size < 0:
        raise ValueError(f"there cannot be {size} bytes at address {address:#x}")
    return memoryview((ctypes.c_ubyte * size).from_address(address))


def parse_stats(text: str, details: bool) -> dict[str, Any]:
    """Programs of release 0.1 may count on every value being a number."""
    figures: dict[str, Any] = json.loads(text)
    return {name: it for name, it in figures.items() if details or isinstance(it, int | float)}
