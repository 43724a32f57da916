"""A key-value store and cache that is reached by one-sided RDMA, shared memory or TCP."""

from farkv._asyncio import AsyncClient
from farkv._client import Client
from farkv._completions import Completion, CompletionQueue
from farkv._native import VERSION as _VERSION
from farkv._native import Call, Metadata, Registration
from farkv._node import Node
from farkv.errors import (
    BufferTooSmallError,
    ClosedError,
    CorruptError,
    DeniedError,
    FarKVError,
    FullError,
    IncompatibleError,
    MaybeAppliedError,
    NodeError,
    NotAppliedError,
    NumberError,
    SizeError,
    UnavailableError,
)

__version__ = _VERSION

__all__ = [
    "AsyncClient",
    "BufferTooSmallError",
    "Call",
    "Client",
    "ClosedError",
    "Completion",
    "CompletionQueue",
    "CorruptError",
    "DeniedError",
    "FarKVError",
    "FullError",
    "IncompatibleError",
    "MaybeAppliedError",
    "Metadata",
    "Node",
    "NodeError",
    "NotAppliedError",
    "NumberError",
    "Registration",
    "SizeError",
    "UnavailableError",
]
