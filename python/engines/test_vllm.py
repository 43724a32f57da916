import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace as Fields

import numpy as np
from vllm.v1.kv_offload.base import LookupResult, ReqContext, make_offload_key
from vllm.v1.kv_offload.tiering.base import ParentContext, TransferJob
from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory

import farkv

CHUNK_BYTES, REQUEST = 128 << 10, ReqContext("request")
KEYS = [make_offload_key(bytes([it]) * 32, 0) for it in range(4)]
CONTENTS = np.random.default_rng(1).integers(256, size=(8, CHUNK_BYTES), dtype=np.uint8)


class Job(TransferJob):
    keys, chunk_ids = (), ()

    def __init__(self, keys, chunks, has_room=True):
        super().__init__(7, REQUEST, False)
        self.keys, self.chunk_ids, self.has_room = keys, np.array(chunks), has_room

    def materialize(self):
        return self.has_room


@contextmanager
def tier(settings, memory, dtype="bfloat16", layout="LBHNC"):
    """vLLM makes its specification only in a running engine, so this has just the fields that are read."""
    parallel = Fields(
        tp_size=1, pp_size=1, pcp_size=1, dcp_size=1, rank=0, is_parallelism_agnostic=False
    )
    config = Fields(
        model=Fields(name="org/model", dtype=dtype),
        cache=Fields(tokens_per_hash=16),
        groups=[],
        parallel=parallel,
        kv_cache_layout=layout,
        canonical_layout=False,
        replicated_layout=False,
    )
    it = SecondaryTierFactory.create_secondary_tier(
        {"type": "Tier", "module_path": "farkv.vllm"} | settings,
        ParentContext(threading.Lock(), memoryview(memory)),
        Fields(config=config, blocks_per_chunk=1),
    )
    try:
        yield it
    finally:
        it.shutdown()


def finish(it):
    assert it.has_pending_work()
    it.drain_jobs()
    (result,) = it.get_finished_jobs()
    assert result.job_id == 7
    return result


def hits(it):
    deadline = time.monotonic() + 120
    while LookupResult.RETRY in (found := [it.lookup(key, REQUEST) for key in KEYS]):
        assert time.monotonic() < deadline
        it.on_schedule_end(None)
    return [result is LookupResult.HIT for result in found]


def store(settings):
    with tier(settings, CONTENTS.copy()) as it:
        it.submit_store(Job(KEYS[:3], [5, 0, 2]))
        assert finish(it).transfer_bytes == 3 * CHUNK_BYTES


def test_another_process_loads_the_chunks(settings):
    memory = np.zeros_like(CONTENTS)
    with tier(settings, memory) as it:
        assert hits(it) == [True, True, True, False]
        it.submit_load(Job(KEYS[:3], [1, 7, 3]))
        result = finish(it)
        assert (result.success, result.transfer_bytes) == (True, 3 * CHUNK_BYTES)
        assert result.transfer_time > 0
        assert (memory[[1, 7, 3]] == CONTENTS[[5, 0, 2]]).all()
        it.submit_load(Job(KEYS, [], has_room=False))
        assert finish(it).success
        it.on_request_finished(REQUEST)
    for change in ({"dtype": "float16"}, {"layout": "LBNHC"}):
        with tier(settings, memory, **change) as it:
            assert not any(hits(it))


def test_a_chunk_that_has_gone_since_its_look_up_becomes_a_miss(settings, node):
    with tier(settings | {"namespace": "gone"}, CONTENTS.copy()) as it:
        it.submit_store(Job(KEYS, range(4)))
        assert finish(it).success
        assert all(hits(it))
        with farkv.Client(node.address) as client:
            client.delete(
                next(key for key in client.scan("gone/") if key.endswith(KEYS[1].hex().encode()))
            )
        it.submit_load(Job(KEYS, range(4)))
        result = finish(it)
        assert (result.success, result.successful_keys) == (False, [KEYS[0], *KEYS[2:]])
        assert hits(it) == [True, False, True, True]


def test_with_no_store_everything_misses(absent):
    with tier(absent, CONTENTS.copy()) as it:
        it.submit_store(Job(KEYS, range(4)))
        assert not finish(it).success
        assert not any(hits(it))
