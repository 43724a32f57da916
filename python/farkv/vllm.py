"""FarKV as a secondary tier of vLLM's KV offloading. docs/engines.md says how to name it."""

import json
from collections.abc import Collection, Iterable
from itertools import compress
from typing import Any

import numpy as np
from vllm.v1.kv_offload.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.base import Locality, LookupResult, Medium, OffloadKey, ReqContext
from vllm.v1.kv_offload.file_mapper import FileMapper
from vllm.v1.kv_offload.tiering.base import (
    JobResult,
    ParentContext,
    SecondaryTierManager,
    TransferJob,
)

from farkv._engines import Cache, Kind, Parts, Task, TaskQueue

__all__ = ["Tier"]


class _Lookups(AsyncLookupManager):
    """vLLM asks for one key at a time. This class of its own gathers those of a step."""

    def __init__(self, tier_type: str, cache: Cache, prefix: str) -> None:
        super().__init__(tier_type)
        self._cache, self._prefix = cache, prefix

    def names(self, keys: Iterable[OffloadKey]) -> list[str]:
        return [self._prefix + it.hex() for it in keys]

    def batch_lookup(self, keys: list[OffloadKey], req_context: ReqContext) -> list[bool]:
        return self._cache.run(Task("look_up", self.names(keys))).successes


class Tier(SecondaryTierManager):
    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        parent_ctx: ParentContext,
        tier_type: str,
        backpressure_detector: Any = None,
        access_mode: str = "readwrite",
        locality: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(offloading_spec, parent_ctx, tier_type, backpressure_detector, access_mode)
        self.locality = Locality(locality) if locality else Locality.REMOTE
        # This is vLLM's own list of what makes stored blocks differ. It lacks the order of their bytes.
        layout = FileMapper.from_offloading_spec(
            "", offloading_spec, offloading_spec.blocks_per_chunk, parallel_agnostic=True
        )
        fields = layout.get_run_config()
        self._cache = Cache("vllm", settings)
        order = str(offloading_spec.config.kv_cache_layout)
        traits = json.dumps(fields, sort_keys=True), order, layout.rank, self.block_size_bytes
        self._lookups = _Lookups(
            tier_type, self._cache, self._cache.prefix(fields["model_name"], *traits)
        )
        view = np.frombuffer(parent_ctx.kv_view, np.uint8)
        self._memory = self._cache.register(view.ctypes.data, view.nbytes)
        self._tasks = TaskQueue[tuple[int, Kind, list[OffloadKey]]](self._cache)

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        found = self._lookups.lookup(key, req_context)
        return (
            LookupResult.RETRY
            if found is None
            else LookupResult.HIT
            if found
            else LookupResult.MISS
        )

    def _submit(self, kind: Kind, job_id: int, keys: Collection[OffloadKey], chunks: Any) -> None:
        size = self.block_size_bytes
        parts = Parts(self._memory, np.asarray(chunks, np.int64) * size, [size] * len(keys), size)
        self._tasks.submit(Task(kind, self._lookups.names(keys), parts), (job_id, kind, list(keys)))

    def submit_store(self, job_metadata: TransferJob) -> None:
        self._submit("store", job_metadata.job_id, job_metadata.keys, job_metadata.chunk_ids)

    def submit_load(self, job_metadata: TransferJob) -> None:
        job = job_metadata
        # With no room in host memory, the job is to succeed and move nothing.
        self._submit(
            "load", job.job_id, *((job.keys, job.chunk_ids) if job.materialize() else ((), ()))
        )

    def get_finished_jobs(self) -> list[JobResult]:
        results = []
        for (successes, moved, seconds), (job_id, kind, keys) in self._tasks.pop_all().values():
            done, result = list(compress(keys, successes)), JobResult(job_id, all(successes))
            result.transfer_time, result.transfer_bytes = seconds, sum(moved)
            if kind == "store":
                self._lookups.mark_present(done)
            elif not result.success:
                # Still taken for hits, these would be loaded again at every step.
                self._lookups.mark_miss(set(keys) - set(done))
                result.successful_keys = done or None
            results.append(result)
        return results

    def has_pending_work(self) -> bool:
        return bool(self._tasks)

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._lookups.cleanup(req_context.req_id)

    def on_schedule_end(self, context: object) -> None:
        self._lookups.flush()

    def drain_jobs(self) -> None:
        self._tasks.drain()

    def shutdown(self) -> None:
        self._lookups.shutdown()
        self._cache.close()
