"""A cluster from Python. `scripts/test` puts etcd on PATH, and builds the programs."""

import asyncio
import os
import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

import farkv
from farkv._engines import Cache, Task

PROGRAMS = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target")) / "debug"


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def etcd(tmp_path):
    etcd = free_address()
    urls = [f"--{name}-client-urls=http://{etcd}" for name in ("listen", "advertise")]
    peer = f"--listen-peer-urls=http://{free_address()}"
    with running("etcd", f"--data-dir={tmp_path}/etcd", peer, *urls):
        yield etcd


def test_an_engine_gives_memory_to_a_cluster(etcd, eventually):
    address, task = f"etcd://{etcd}/pool", Task("store", ["key"], [memoryview(bytes(100_000))])
    create = [PROGRAMS / "kv", "--server", address, "cluster", "create", "--replicas", "1"]
    eventually(lambda: subprocess.run(create, check=False, capture_output=True).returncode == 0)
    with closing(
        Cache("test", {"server": address, "node": {"size": "16MiB", "lease": 3600}})
    ) as cache:
        eventually(lambda: cache.run(task).successes == [True])
        with farkv.Client(address, timeout=120) as client:
            assert client.contains("key")
            assert client.stats(details=True)["when_full"] == "evict"


def test_a_cluster_takes_the_same_calls_and_names_a_lost_node(etcd, eventually):
    keys = [str(number) for number in range(64)]
    address = f"etcd://{etcd}/pool"

    def kv(*words):
        command = [PROGRAMS / "kv", "--server", address, *words]
        return subprocess.run(command, check=False, capture_output=True)

    def is_healthy():
        lines = kv("cluster", "status").stdout.splitlines()
        return len(lines) == 4 and lines[0].startswith(b"healthy")

    with ExitStack() as stack:
        eventually(lambda: kv("cluster", "create", "--replicas", "1").returncode == 0)
        flags = f"--listen 127.0.0.1:0 --size 16MiB --lease 1h --etcd {etcd} --cluster pool".split()
        program = stack.enter_context(running(PROGRAMS / "kv-server", *flags))
        embedded = stack.enter_context(farkv.Node("16MiB", lease=3600, etcd=etcd, cluster="pool"))
        eventually(is_healthy)

        client = stack.enter_context(farkv.Client(address, timeout=120))
        client.batch([farkv.Call.put(key, key.encode() * 20_000) for key in keys])
        assert all(client.get(key) == key.encode() * 20_000 for key in keys)
        assert (client.count_leading(keys), client.stats()["keys"]) == (64, 64)

        async def count():
            async with farkv.AsyncClient(address, timeout=120) as tasks:
                return await asyncio.gather(*(tasks.increment("count") for _ in range(20)))

        assert sorted(asyncio.run(count())) == list(range(1, 21))
        with farkv.Client(embedded.address, timeout=120) as member:
            assert 0 < member.stats()["keys"] < 65
        program.terminate()
        with pytest.raises(farkv.UnavailableError, match="is down"):
            eventually(lambda: not all(client.contains(key) for key in keys))
