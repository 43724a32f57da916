import threading
from contextlib import contextmanager

import pytest
import torch
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context, get_parallel

PAGE, PAGES, LAYERS, SIZE = 16, 5, 3, 256
TOKENS = list(range(PAGE * PAGES))
LAYOUTS = ["layer_first", "page_first", "page_first_direct"]
CASES = [("mha", it) for it in [*LAYOUTS, "page_head"]] + [("mla", it) for it in LAYOUTS]


def pools(attention, layout, dtype):
    common = {
        "size": SIZE,
        "page_size": PAGE,
        "dtype": dtype,
        "layer_num": LAYERS,
        "device": "cpu",
        "enable_memory_saver": False,
    }
    own = {
        "device_capacity_tokens": SIZE,
        "start_layer": 0,
        "end_layer": LAYERS - 1,
        "pin_memory": False,
    }
    if attention == "mha":
        device, host = (
            MHATokenToKVPool(head_num=4, head_dim=128, enable_alt_stream=False, **common),
            MHATokenToKVPoolHost,
        )
    else:
        device, host = (
            MLATokenToKVPool(kv_lora_rank=512, qk_rope_head_dim=64, **common),
            MLATokenToKVPoolHost,
        )
        own["target_layer_num"] = LAYERS
    return device, host(device.get_device_pool_infos()[0].buffer_info, 2, 0, PAGE, layout, **own)


@contextmanager
def controller(
    settings, attention="mha", layout="page_first", dtype=torch.bfloat16, rank=0, model="org/model"
):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    ranks = {
        "tp_rank": rank,
        "tp_size": 2,
        "attn_tp_size": 2,
        "attn_tp_rank": rank,
        "moe_tp_size": 2,
        "moe_tp_rank": rank,
        "pp_rank": 0,
        "pp_size": 1,
        "attn_dcp_size": 1,
        "attn_dcp_rank": 0,
    }
    with get_context().override_server_args(), get_parallel().override(**ranks):
        device, host = pools(attention, layout, dtype)
        allocator = PagedTokenToKVPoolAllocator(SIZE, PAGE, dtype, "cpu", device, False)
        names = {"backend_name": "farkv", "module_path": "farkv.sglang", "class_name": "Storage"}
        it = HiCacheController(
            allocator,
            host,
            PAGE,
            torch.distributed.group.WORLD,
            threading.Event(),
            io_backend="direct",
            storage_backend="dynamic",
            prefetch_threshold=PAGE,
            model_name=model,
            storage_backend_extra_config=names | settings,
            enable_storage_metrics=True,
        )
        try:
            yield it
        finally:
            it.detach_storage_backend()


def indices(*pages):
    return torch.cat([torch.arange(PAGE) + PAGE * it for it in pages])


def page(host, number):
    blank = host.get_dummy_flat_data_page()
    seeded = torch.Generator().manual_seed(number)
    return torch.randint(256, (blank.nbytes,), dtype=torch.uint8, generator=seeded).view(
        blank.dtype
    )


def fill(host, places):
    for number, place in enumerate(places):
        host.set_from_flat_data_page(PAGE * place, page(host, number))


def holds(host, place, number):
    return (
        host.get_data_page(PAGE * place)
        .view(torch.uint8)
        .equal(page(host, number).view(torch.uint8))
    )


def hashes():
    return get_storage_hash_str(TOKENS, None, page_size=PAGE)


def back_up(it, places):
    fill(it.mem_pool_host, places)
    it.write_storage(indices(*places), TOKENS, hashes()[: len(places)])
    return it.ack_backup_queue.get(timeout=120).completed_tokens // PAGE


def hits(it):
    it.prefetch("request", TOKENS)
    return it.prefetch_hit_queue.get(timeout=120)


def store(settings):
    for attention, layout in CASES:
        with controller(settings, attention, layout) as it:
            assert back_up(it, [7, 2, 3, 9]) == 4


@pytest.mark.parametrize(("attention", "layout"), CASES)
def test_another_process_gets_the_pages_back_bit_for_bit(settings, attention, layout):
    with controller(settings, attention, layout) as it:
        operation, places = hits(it), [1, 8, 4, 5]
        assert operation.storage_hit_count == 4 * PAGE
        operation.host_indices = indices(*places)
        it.prefetch_buffer.put(operation)
        assert it.ack_prefetch_queue.get(timeout=120).completed_tokens == 4 * PAGE
        assert all(holds(it.mem_pool_host, place, number) for number, place in enumerate(places))
        assert back_up(it, places) == 4
        metrics = it.storage_backend.get_stats()
        assert (metrics.prefetch_pgs, metrics.backup_pgs) == ([4], [])


def test_models_ranks_and_types_are_kept_apart_and_ranks_share_what_is_replicated(settings):
    for change in ({"model": "other"}, {"rank": 1}, {"dtype": torch.float16}):
        with controller(settings, **change) as it:
            assert hits(it).storage_hit_count == 0
    with controller(settings, "mla", rank=1) as it:
        assert hits(it).storage_hit_count == 4 * PAGE


def test_clear_deletes_one_model(settings):
    with controller(settings, model="cleared") as it:
        assert back_up(it, [0]) == 1
        assert it.storage_backend.clear()
        assert hits(it).storage_hit_count == 0
    with controller(settings) as it:
        assert hits(it).storage_hit_count == 4 * PAGE


@pytest.mark.parametrize("has_addresses", [True, False])
def test_a_hybrid_model_has_the_prefixes_that_all_its_pools_can_restore(settings, has_addresses):
    def refuse(_):
        raise NotImplementedError

    with controller(settings) as it:
        storage, keys, name = it.storage_backend, hashes(), f"window{has_addresses}"
        host = pools("mha", "layer_first", torch.float16)[1]
        if not has_addresses:
            host.get_page_buffer_meta = refuse
        storage.register_mem_host_pool_v2(host, name)
        fill(host, [3, 1, 2])
        stored = PoolTransfer(name, indices(3, 1, 2), keys=[keys[0], keys[2], keys[3]])
        assert storage.batch_set_v2([stored]) == {name: [True] * 3}

        def exists(policy, **more):
            found = storage.batch_exists_v2(keys, [PoolTransfer(name, hit_policy=policy, **more)])
            return found.restorable_prefix_pages, found.extra_pool_hit_pages

        assert exists(PoolHitPolicy.ALL_PAGES) == ([1], {PoolName.KV: 4, name: 1})
        assert exists(PoolHitPolicy.TRAILING_PAGES, keys=keys[:2]) == (
            [1, 4],
            {PoolName.KV: 4, name: 4},
        )
        assert exists(PoolHitPolicy.BLOCK_GROUPS, block_pages=3) == (
            [1, 2, 3, 4],
            {PoolName.KV: 4, name: 3},
        )
        wanted = PoolTransfer(name, indices(5, 6, 7), keys=keys[1:4])
        assert storage.batch_get_v2([wanted]) == {name: [False, True, True]}
        assert holds(host, 6, 1)
        assert holds(host, 7, 2)
        assert storage.batch_get_v2([PoolTransfer("unknown", indices(0), keys=keys[:1])]) == {
            "unknown": [False]
        }


def test_with_no_store_everything_misses(absent):
    with controller(absent) as it:
        assert back_up(it, [0, 1]) == 0
        assert hits(it).storage_hit_count == 0
        assert it.storage_backend.batch_get_v1(hashes()[:1], indices(0)) == [False]
        assert not it.storage_backend.clear()
