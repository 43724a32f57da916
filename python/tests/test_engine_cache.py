"""What the adapters for LLM engines share. python/engines tests the adapters themselves."""

import os
import select
import socket
from contextlib import closing

import numpy as np
import pytest

import farkv
from farkv._engines import Cache, Parts, Task, TaskQueue
from farkv._engines.settings import Settings, with_nearest_card

BLOCK_BYTES, KEYS = 80 << 10, ["a", "b"]


def block(size=BLOCK_BYTES):
    return [memoryview(bytearray(os.urandom(size)))]


def stores(cache, key="key"):
    return cache.run(Task("store", [key], block())).successes == [True]


@pytest.fixture
def cache(node, transport):
    with closing(
        Cache("test", {"server": node.address, "transport": transport, "timeout": 120})
    ) as it:
        yield it


def test_blocks_go_to_and_from_registered_memory_and_are_sent_once(cache):
    memory = np.frombuffer(bytearray(os.urandom(4 * BLOCK_BYTES)), np.uint8)
    registered, queue = cache.register(memory.ctypes.data, memory.nbytes), TaskQueue(cache)

    def run(kind, keys, first):
        offsets = first + 4096 * np.arange(20 * len(keys))[::-1]
        number = queue.submit(
            Task(kind, keys, Parts(registered, offsets, [4096] * len(offsets), BLOCK_BYTES)), None
        )
        queue.drain()
        return queue.pop(number)[0][:2]

    assert run("store", KEYS, 0) == ([True] * 2, [BLOCK_BYTES] * 2)
    assert run("store", KEYS, 0) == ([True] * 2, [0] * 2)
    assert cache.run(Task("look_up", ["a", "absent"])).successes == [True, False]
    assert run("load", KEYS, 2 * BLOCK_BYTES) == ([True] * 2, [BLOCK_BYTES] * 2)
    assert (memory[: 2 * BLOCK_BYTES] == memory[2 * BLOCK_BYTES :]).all()
    assert run("load", KEYS, 3 * BLOCK_BYTES) == ([False] * 2, [0] * 2)


def test_a_task_that_is_given_up_neither_silences_the_descriptor_nor_keeps_it_ringing(cache):
    queue = TaskQueue(cache)
    for _ in range(3):
        number = queue.submit(Task("look_up", KEYS), None)
        assert select.select([queue], [], [], 120)[0]
        os.eventfd_read(queue.fileno())
    queue.drain()
    assert queue.pop(number)[0].successes == [False, False]
    assert queue.pop(number - 1) is not None
    assert select.select([queue], [], [], 0)[0]
    assert queue.pop(number) is None
    assert not select.select([queue], [], [], 0)[0]


@pytest.mark.parametrize("size", [BLOCK_BYTES - 1, BLOCK_BYTES + 1])
def test_a_block_of_the_wrong_size_is_a_miss_and_makes_way(cache, client, size, eventually):
    client.put("key", block(size))
    assert cache.run(Task("load", ["key"], block())).successes == [False]
    eventually(lambda: not client.contains("key"))


def test_a_corrupt_block_is_a_miss_and_makes_way(tmp_path, eventually):
    region, value = tmp_path / "region", block()
    with (
        farkv.Node("16MiB", format=2, region=region) as node,
        closing(Cache("test", {"server": node.address, "timeout": 120})) as cache,
    ):
        cache.client.put("key", value)
        with region.open("r+b") as file:
            file.seek(file.read().index(value[0][5000:5032]))
            file.write(bytes(32))
        assert cache.run(Task("load", ["key"], block())).successes == [False]
        eventually(lambda: not cache.client.contains("key"))


def test_an_absent_store_is_one_line_and_is_used_once_it_is_there(transport, caplog, eventually):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    memory = np.zeros(4096, np.uint8)
    with closing(
        Cache("test", {"server": address, "transport": transport, "timeout": 20})
    ) as cache:
        cache.register(memory.ctypes.data, memory.nbytes)
        for _ in range(2):
            assert not any(stores(cache) for _ in range(5))
            assert not cache.clear("model")
            with farkv.Node("16MiB", listen=address, transports=[transport], lease=3600):
                eventually(lambda: stores(cache))
    assert [it.levelname for it in caplog.records] == ["WARNING"]


def test_a_frozen_store_misses_until_it_goes_on(stoppable, caplog, eventually):
    with closing(Cache("test", {"server": stoppable.address, "transport": "tcp"})) as cache:
        eventually(lambda: stores(cache))
        stoppable.stop()
        assert cache.run(Task("look_up", ["key"])).successes == [False]
        # This is the error that a call gives without waiting.
        eventually(
            lambda: isinstance(
                cache.client.batch([farkv.Call.touch("key")], return_exceptions=True)[0],
                farkv.UnavailableError,
            )
        )
        assert not stores(cache, "other")
        stoppable.resume()
        eventually(lambda: cache.run(Task("look_up", ["key"])).successes == [True])
    assert len(caplog.records) == 1


def test_a_full_store_drops_stores_and_still_serves(cache, client, caplog, eventually):
    count = next(it for it in range(1000) if not stores(cache, str(it)))
    assert not any(stores(cache, f"more{it}") for it in range(20))
    assert cache.run(Task("load", ["0"], block())).successes == [True]
    assert ["is full" in it.message for it in caplog.records] == [True]
    client.batch(farkv.Call.delete(str(it)) for it in range(count))
    eventually(lambda: stores(cache))


def test_settings_come_from_the_engine_and_then_from_variables(monkeypatch):
    for name, value in {
        "SERVER": "etcd://a:1,b:2/pool",
        "TIMEOUT": " 2 ",
        "TRANSPORT": "shm",
    }.items():
        monkeypatch.setenv(f"FARKV_{name}", value)
    it = Settings.read({"transport": "tcp", "token_file": "t", "node": {"size": "1GiB"}})
    assert (it.server, it.client["timeout"], it.client["transport"]) == (
        "etcd://a:1,b:2/pool",
        2,
        "tcp",
    )
    assert it.node == {
        "size": "1GiB",
        "format": 2,
        "when_full": "evict",
        "etcd": "a:1,b:2",
        "cluster": "pool",
        "token_file": "t",
    }
    monkeypatch.setenv("FARKV_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="FARKV_TIMEOUT"):
        Settings.read({})


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"timout": 1}, "did you mean 'timeout'"),
        ({"transport": "udp"}, "transport: "),
        ({"server": 7420}, "are text"),
        ({"node": "1GiB"}, "needs a size"),
        ({"node": {"size": 1, "lisen": ""}}, "did you mean 'listen'"),
        ({"node": {"size": "1GiB"}}, "joins a cluster"),
    ],
)
def test_a_mistake_in_the_settings_is_named(given, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Cache("test", given)


def test_a_rank_takes_the_active_card_nearest_to_its_gpu(tmp_path):
    def link(name, target):
        (tmp_path / "devices" / target).mkdir(parents=True)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(tmp_path / "devices" / target)

    for card, bridge, state in (
        ("far", "a/1", "4: ACTIVE"),
        ("near", "b/1", "4: ACTIVE"),
        ("down", "b/2", "1: DOWN"),
    ):
        link(f"class/infiniband/{card}/device", f"{bridge}/card")
        (tmp_path / f"class/infiniband/{card}/ports/1").mkdir(parents=True)
        (tmp_path / f"class/infiniband/{card}/ports/1/state").write_text(state)
    link("bus/pci/devices/gpu", "b/2/gpu")
    link("bus/pci/devices/apart", "c/gpu")
    assert with_nearest_card({}, "gpu", tmp_path) == {"rdma_device": "near"}
    assert with_nearest_card({}, "apart", tmp_path) == {}
    assert with_nearest_card({"rdma_device": "far"}, "gpu", tmp_path) == {"rdma_device": "far"}


def test_a_long_task_goes_as_several_batches_and_keeps_its_order(cache):
    size, keys, queue = 1 << 20, [f"key{it}" for it in range(13)], TaskQueue(cache)
    blocks, loaded = [block(size)[0] for _ in keys], [memoryview(bytearray(size)) for _ in keys]
    assert cache.run(Task("store", keys[::2], blocks[::2])).successes == [True] * 7
    number = queue.submit(Task("load", keys, loaded), "context")
    assert len(queue) == 1
    queue.drain()
    outcome, context = queue.pop(number)
    assert (outcome.successes, context) == ([it % 2 == 0 for it in range(13)], "context")
    assert loaded[::2] == blocks[::2]
