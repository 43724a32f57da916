"""What an engine asks of the store, as calls, and what their results mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from farkv._native import Call
from farkv._types import Buffers, Numbers
from farkv.errors import BufferTooSmallError, CorruptError

Kind = Literal["look_up", "load", "store"]


@dataclass(frozen=True)
class Parts:
    """Blocks of one size, each with the same number of parts in the engine's memory."""

    memory: Buffers
    offsets: Numbers
    sizes: Numbers
    block_bytes: int


@dataclass(frozen=True)
class Task:
    """A look-up touches its keys, so that they outlast the load that follows."""

    kind: Kind
    keys: Sequence[str]
    blocks: Parts | Sequence[memoryview] = ()
    is_possible: bool = True

    @classmethod
    def failing(cls, kind: Kind, count: int) -> "Task":
        """Stands for a task that could not be made."""
        return cls(kind, [""] * count, is_possible=False)

    def calls(self) -> Sequence[Call[Any]]:
        keys, blocks = self.keys, self.blocks
        if not self.is_possible:
            return []
        if self.kind == "look_up":
            return [Call.touch(key) for key in keys]
        if isinstance(blocks, Parts):
            where = (blocks.memory, blocks.offsets, blocks.sizes)
            if self.kind == "load":
                return Call.get_into_many(keys, *where)
            return Call.put_if_absent_many(keys, *where, touch=True)
        pairs = zip(keys, blocks, strict=True)
        if self.kind == "load":
            return [Call.get_into(key, block) for key, block in pairs]
        return [Call.put_if_absent(key, block, touch=True) for key, block in pairs]

    def size(self, index: int) -> int:
        blocks = self.blocks
        return blocks.block_bytes if isinstance(blocks, Parts) else blocks[index].nbytes

    def total_bytes(self) -> int:
        blocks = self.blocks
        if isinstance(blocks, Parts):
            return blocks.block_bytes * len(self.keys)
        return sum(it.nbytes for it in blocks)

    def judge(self, index: int, result: object) -> Literal["done", "moved", "failed", "unfit"]:
        """A block is unfit if it is corrupt, or is not of the size that the engine expects."""
        if isinstance(result, CorruptError | BufferTooSmallError):
            return "unfit"
        if isinstance(result, Exception):
            return "failed"
        if self.kind == "look_up":
            return "done" if result else "failed"
        if self.kind == "store":
            return "done" if result is None else "moved"
        return "failed" if result is None else "moved" if result == self.size(index) else "unfit"
