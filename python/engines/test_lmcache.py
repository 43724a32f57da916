import json
import select
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.plugin_l2_adapter import PluginL2AdapterConfig
from lmcache.v1.memory_management import MemoryFormat, MemoryObjMetadata, TensorMemoryObj
from lmcache.v1.platform import consume_fd

import farkv

SHAPE, CHUNK_BYTES, CHUNKS = torch.Size([2, 4, 256, 64]), 256 << 10, 6


def plugin(settings):
    names = {"type": "plugin", "module_path": "farkv.lmcache", "class_name": "Adapter"}
    return names | {"adapter_params": settings}


def contents():
    seeded = torch.Generator().manual_seed(1)
    return torch.randint(256, (CHUNKS * CHUNK_BYTES,), dtype=torch.uint8, generator=seeded)


def keys(**changes):
    fields = {"model_name": "org/model", "kv_rank": 1} | changes
    return [ObjectKey(chunk_hash=bytes([it]), **fields) for it in range(CHUNKS)]


class Engine:
    """It waits for each descriptor and reads it, as LMCache's controllers do."""

    def __init__(self, settings, memory, dtype=torch.bfloat16):
        arena = L1MemoryDesc(memory.data_ptr(), memory.numel(), 1)
        self.adapter = create_l2_adapter(PluginL2AdapterConfig.from_dict(plugin(settings)), arena)
        self.close, self.layout = self.adapter.close, {0: MemoryLayoutDesc([SHAPE], [dtype])}
        self.objects = [
            TensorMemoryObj(
                it,
                MemoryObjMetadata(
                    SHAPE,
                    dtype,
                    0,
                    CHUNK_BYTES,
                    1,
                    fmt=MemoryFormat.KV_2LTD,
                    shapes=[SHAPE],
                    dtypes=[dtype],
                ),
                None,
            )
            for it in memory.split(CHUNK_BYTES)
        ]

    def wait(self, descriptor, query):
        while True:
            assert select.select([descriptor], [], [], 120)[0]
            consume_fd(descriptor)
            if (result := query()) is not None:
                return result

    def store(self, keys):
        task = self.adapter.submit_store_task(keys, self.objects[: len(keys)])
        return self.wait(
            self.adapter.get_store_event_fd(),
            lambda: self.adapter.pop_completed_store_tasks().get(task),
        )

    def look_up(self, keys):
        task = self.adapter.submit_lookup_and_lock_task(keys, self.layout)
        descriptor = self.adapter.get_lookup_and_lock_event_fd()
        return self.wait(
            descriptor, lambda: self.adapter.query_lookup_and_lock_result(task)
        ).get_indices_list()

    def load(self, keys):
        task = self.adapter.submit_load_task(keys, self.objects)
        return self.wait(
            self.adapter.get_load_event_fd(), lambda: self.adapter.query_load_result(task)
        ).get_indices_list()


def store(settings):
    with closing(Engine(settings, contents())) as engine:
        assert engine.store(keys()[:4]).bytes_transferred() == 4 * CHUNK_BYTES


def test_another_process_loads_the_chunks_and_sends_only_new_ones(settings):
    memory = torch.zeros_like(contents())
    with closing(Engine(settings, memory)) as engine:
        assert engine.look_up(keys()) == engine.load(keys()) == [0, 1, 2, 3]
        assert memory[: 4 * CHUNK_BYTES].equal(contents()[: 4 * CHUNK_BYTES])
        engine.adapter.submit_unlock(keys())
        engine.adapter.submit_touch(keys())
        assert engine.store(keys()).bytes_transferred() == 2 * CHUNK_BYTES
        engine.adapter.delete(keys()[4:])
        assert engine.look_up(keys()) == [0, 1, 2, 3]
        assert engine.adapter.get_usage().total_bytes_used == 0


def test_models_ranks_salts_and_types_are_kept_apart(settings):
    with closing(Engine(settings, contents())) as engine:
        for change in (
            {"model_name": "org"},
            {"kv_rank": 2},
            {"cache_salt": "a"},
            {"object_group_id": 1},
        ):
            assert engine.look_up(keys(**change)) == []
    with closing(Engine(settings, contents(), torch.float16)) as engine:
        assert engine.look_up(keys()) == engine.load(keys()) == []


def test_with_no_store_everything_misses(absent):
    with closing(Engine(absent, contents())) as engine:
        assert not engine.store(keys()).is_successful()
        assert engine.look_up(keys()) == engine.load(keys()) == []
        engine.adapter.delete(keys())
        assert engine.adapter.report_status() == {
            "is_healthy": True,
            "type": "farkv",
            "is_store_reachable": False,
        }


def test_a_mistake_in_the_settings_is_named():
    with pytest.raises(ValueError, match="did you mean 'server'"):
        Engine({"sever": "127.0.0.1"}, contents())


def test_its_own_benchmark_verifies_every_block_on_a_full_node():
    with farkv.Node("256MiB", format=2, when_full="evict", lease=3600) as node:
        with farkv.Client(node.address) as client:
            client.batch(farkv.Call.put(str(it), bytes(1 << 20)) for it in range(300))
        adapter = json.dumps(plugin({"server": node.address, "timeout": 60}))
        command = [
            Path(sys.executable).with_name("lmcache"),
            "bench",
            "l2",
            "--l2-adapter",
            adapter,
        ]
        command += [
            "--no-skip-verify",
            "--num-keys",
            "16",
            "--data-size-kb",
            "256",
            "--rounds",
            "3",
        ]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
    assert "All 16 keys data verified OK" in ended.stdout, ended.stdout
