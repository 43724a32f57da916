"""Why a call failed.

A failed call has not changed the store, unless it raises MaybeAppliedError. The one exception is a
CorruptError from `clear` or `delete_prefix`, which comes after the other keys have been deleted.
"""


class FarKVError(Exception):
    """The base of them all."""


class NotAppliedError(FarKVError, ConnectionError):
    """The node could not be reached, or the deadline passed. It is safe to try again."""


class UnavailableError(NotAppliedError):
    """Every node of the cluster that has the key is down, or with `fail_fast` one that it needs."""


class MaybeAppliedError(FarKVError, ConnectionError):
    """The lane failed with the write in flight. Read the key to find out what happened."""


class FullError(FarKVError):
    """There is no room for the write."""


class CorruptError(FarKVError):
    """What is stored fails its checksum. A put or a delete heals the key."""


class IncompatibleError(FarKVError):
    """The peer is no node that this version can talk to."""


class DeniedError(FarKVError):
    """The token or the certificate was not taken, or the token only allows reading."""


class ClosedError(FarKVError):
    """The client has been closed."""


class NodeError(FarKVError):
    """An embedded node could not start, or failed before it stopped or while it did."""


class SizeError(FarKVError, ValueError):
    """The key is empty, or it or the value is too large."""


class NumberError(FarKVError, ValueError):
    """An increment found no decimal integer, or would leave the range of 64 bits."""


class BufferTooSmallError(FarKVError, ValueError):
    """The value is longer than the buffers given for it. `needed` is its length."""

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message, needed)
        self.needed = needed

    def __str__(self) -> str:
        return str(self.args[0])
