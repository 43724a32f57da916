"""FarKV as an L2 adapter of LMCache. docs/engines.md says how to name it."""

import functools
from itertools import compress
from typing import Any, cast

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

from farkv import Call, Metadata
from farkv._engines import Cache, Kind, Outcome, Task, TaskQueue

__all__ = ["Adapter"]


class Adapter(L2AdapterInterface):
    """A lock is a touch: the store then keeps the block while a tenth of its size is written."""

    def __init__(
        self, settings: dict[str, Any], l1_memory_desc: L1MemoryDesc | None = None
    ) -> None:
        super().__init__()
        self._cache = Cache("lmcache", settings)
        if l1_memory_desc is not None:
            self._cache.register(l1_memory_desc.ptr, l1_memory_desc.size)
        self._stores, self._lookups, self._loads = (
            TaskQueue[list[ObjectKey]](self._cache) for _ in range(3)
        )
        # LMCache's keys lack the layout, and a touch or a delete comes with none.
        self._layouts: dict[tuple[str, int, int], object] = {}
        self._prefix = functools.lru_cache(4096)(self._cache.prefix)

    def _name(self, key: ObjectKey, shapes: Any = None, dtypes: Any = None) -> str:
        owner = key.model_name, key.object_group_id, key.kv_rank
        layout = (tuple(map(tuple, shapes)), tuple(dtypes)) if shapes else self._layouts.get(owner)
        if shapes:
            self._layouts[owner] = layout
        prefix = self._prefix(key.model_name, key.object_group_id, key.cache_salt, layout)
        return f"{prefix}{key.kv_rank:x}/{key.chunk_hash.hex()}"

    def _transfer(self, kind: Kind, keys: list[ObjectKey], objects: list[MemoryObj]) -> Task:
        with self._cache.guard():
            pairs = zip(keys, objects, strict=True)
            names = [self._name(key, *_layout(it.metadata)) for key, it in pairs]
            return Task(kind, names, [memoryview(it.byte_array) for it in objects])
        return Task.failing(kind, len(keys))

    def get_store_event_fd(self) -> int:
        return self._stores.fileno()

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.fileno()

    def get_load_event_fd(self) -> int:
        return self._loads.fileno()

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        return self._stores.submit(self._transfer("store", keys, objects), list(keys))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        results = {}
        for number, ((successes, moved, _), keys) in self._stores.pop_all().items():
            if stored := list(compress(keys, successes)):
                self._notify_keys_stored(stored, list(compress(moved, successes)))
            results[number] = L2StoreResult(all(successes), sum(moved))
        return results

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: dict[int, Any]
    ) -> int:
        task = Task.failing("look_up", len(keys))
        with self._cache.guard():
            layouts = {group: (it.shapes, it.dtypes) for group, it in group_layout_descs.items()}
            task = Task(
                "look_up", [self._name(it, *layouts.get(it.object_group_id, ())) for it in keys]
            )
        return self._lookups.submit(task, [])

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        found = self._lookups.pop(task_id)
        return None if found is None else _bitmap(found[0])

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        """A touch ends by itself."""

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        return self._loads.submit(self._transfer("load", keys, objects), list(keys))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        if (found := self._loads.pop(task_id)) is None:
            return None
        outcome, keys = found
        if loaded := list(compress(keys, outcome.successes)):
            self._notify_keys_accessed(loaded)
        return _bitmap(outcome)

    def submit_touch(self, keys: list[ObjectKey]) -> None:
        self._cache.send([Call.touch(self._name(it)) for it in keys])
        super().submit_touch(keys)

    def delete(self, keys: list[ObjectKey]) -> None:
        with self._cache.guard():
            calls = [call(self._name(it)) for it in keys for call in (Call.metadata, Call.delete)]
            results = self._cache.client.batch(cast(list[Call[Any]], calls))
            # LMCache counts only the bytes that this process has stored, and warns below zero.
            left, sizes = self.get_usage().total_bytes_used, []
            for found in compress(results[::2], results[1::2]):
                sizes.append(min(left, found.length if isinstance(found, Metadata) else 0))
                left -= sizes[-1]
            self._notify_keys_deleted(list(compress(keys, results[1::2])), sizes)

    def get_memory_tags(self) -> MemoryTags:
        return MemoryTags(MemorySegment.DRAM, MemoryResidency.REMOTE)

    def report_status(self) -> dict[str, Any]:
        """LMCache fails its own health check for an unhealthy adapter, and a cache must not do that."""
        return {"is_healthy": True, "type": "farkv", "is_store_reachable": self._cache.is_healthy}

    def close(self) -> None:
        self._cache.close()


def _bitmap(outcome: Outcome) -> Bitmap:
    bitmap = Bitmap(len(outcome.successes))
    bitmap.batched_set([index for index, it in enumerate(outcome.successes) if it])
    return bitmap


def _layout(it: Any) -> tuple[Any, Any]:
    return it.shapes or [it.shape], it.dtypes or [it.dtype]
