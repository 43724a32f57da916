"""What the calls take."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias

from farkv._native import Registration


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _Tensor(Protocol):
    @property
    def __dlpack__(self) -> Callable[..., Any]: ...


Key: TypeAlias = bytes | bytearray | str
Buffer: TypeAlias = _Buffer | _Tensor | Registration
Buffers: TypeAlias = Buffer | Sequence[Buffer]
Numbers: TypeAlias = Sequence[int] | _Buffer | _Tensor
Path: TypeAlias = str | PathLike[str]
Time: TypeAlias = float | timedelta
Transport: TypeAlias = Literal["auto", "rdma", "shm", "tcp"]
