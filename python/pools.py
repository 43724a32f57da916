"""The benchmark's row of full caches. It prints a line of JSON for each run.

`scripts/bench` starts it in a network namespace, because Mooncake Store binds every address.
"""

import ctypes
import functools
import importlib
import itertools
import json
import mmap
import multiprocessing
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, Protocol

import farkv

MIB = 1 << 20
STORE_BYTES = 1024 * MIB
# What is read again and again.
RECENT_BYTES = 128 * MIB
# The values of a batch, by their size.
BATCHES = {64 << 10: 128, 256 << 10: 32, MIB: 32, 16 * MIB: 4}
BUFFER_BYTES = 64 * MIB
MASTER = "127.0.0.1:50051"
_REQUEST = struct.Struct("<?QQ")

Run = dict[str, float]


def memory(size: int) -> memoryview:
    """Like a node's region, it is on huge pages."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    for _ in range(size // MIB):
        mapping.write(bytes([1]) * MIB)
    return memoryview(mapping)


class Store(Protocol):
    """Moves a batch of values with consecutive numbers between itself and its buffer."""

    buffer: memoryview

    def put(self, numbers: range, size: int) -> None: ...
    def get(self, numbers: range, size: int) -> None: ...


class FarKV:
    def __init__(self, address: str, transport: Literal["shm", "tcp"]) -> None:
        self.connect = functools.partial(farkv.Client, address, transport=transport, timeout=60)
        self.client, self.buffer = self.connect(), memory(BUFFER_BYTES)
        self.parts = {
            size: [self.buffer[at * size : (at + 1) * size] for at in range(count)]
            for size, count in BATCHES.items()
        }

    def put(self, numbers: range, size: int) -> None:
        self.client.batch(map(farkv.Call.put, map(str, numbers), self.parts[size]))

    def get(self, numbers: range, size: int) -> None:
        found = self.client.batch(map(farkv.Call.get_into, map(str, numbers), self.parts[size]))
        require(found == [size] * len(numbers), "FarKV lost a value")

    def new_counter(self) -> Callable[[list[str]], int]:
        client = self.connect()
        client.contains("opens the lane")
        return client.count_leading


def join_mooncake(lent_bytes: int) -> Any:
    store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
    failure = store.setup("127.0.0.1", "P2PHANDSHAKE", lent_bytes, 16 * MIB, "tcp", "", MASTER)
    require(not failure, f"Mooncake Store did not start: {failure}")
    return store


def lend_to_mooncake(parent: Connection) -> None:
    store = join_mooncake(STORE_BYTES)
    parent.send("ready")
    parent.recv()
    store.close()


class Mooncake:
    def __init__(self) -> None:
        self.store, self.buffer = join_mooncake(0), memory(BUFFER_BYTES)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))
        require(not self.store.register_buffer(start, BUFFER_BYTES), "it registered no buffer")
        self.parts = {
            size: [start + at * size for at in range(count)] for size, count in BATCHES.items()
        }

    def put(self, numbers: range, size: int) -> None:
        """A full store refuses puts until its master has evicted, so those are made again."""
        left = list(zip(map(str, numbers), self.parts[size], strict=True))
        deadline = time.monotonic() + 60
        while True:
            keys, parts = map(list, zip(*left, strict=True))
            failures = self.store.batch_put_from(keys, parts, [size] * len(left))
            if not (left := list(itertools.compress(left, failures))):
                return
            require(time.monotonic() < deadline, f"Mooncake Store refuses puts: {failures}")
            time.sleep(0.001)

    def get(self, numbers: range, size: int) -> None:
        sizes = [size] * len(numbers)
        found = self.store.batch_get_into(list(map(str, numbers)), self.parts[size], sizes)
        require(found == sizes, "Mooncake Store lost a value")

    def new_counter(self) -> Callable[[list[str]], int]:
        return lambda keys: sum(self.store.batch_is_exist(keys))


def place(numbers: range, size: int) -> slice:
    """Where a floor keeps a batch."""
    length = len(numbers) * size
    start = numbers.start // len(numbers) % (RECENT_BYTES // length) * length
    return slice(start, start + length)


class Memcpy:
    def __init__(self) -> None:
        self.region, self.buffer = memory(RECENT_BYTES), memory(BUFFER_BYTES)

    def put(self, numbers: range, size: int) -> None:
        self.region[place(numbers, size)] = self.buffer[: len(numbers) * size]

    def get(self, numbers: range, size: int) -> None:
        self.buffer[: len(numbers) * size] = self.region[place(numbers, size)]


def serve_socket(parent: Connection) -> None:
    region, listener = memory(RECENT_BYTES), socket.create_server(("127.0.0.1", 0))
    parent.send(listener.getsockname())
    peer = listener.accept()[0]
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    while request := peer.recv(_REQUEST.size, socket.MSG_WAITALL):
        is_put, start, stop = _REQUEST.unpack(request)
        if is_put:
            peer.recv_into(region[start:stop], 0, socket.MSG_WAITALL)
        peer.sendall(b"!" if is_put else region[start:stop])


class Socket:
    def __init__(self, address: tuple[str, int]) -> None:
        self.peer, self.buffer = socket.create_connection(address), memory(BUFFER_BYTES)
        self.peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def put(self, numbers: range, size: int) -> None:
        there = place(numbers, size)
        self.peer.sendall(_REQUEST.pack(True, there.start, there.stop))
        self.peer.sendall(self.buffer[: len(numbers) * size])
        require(self.peer.recv(1) == b"!", "the socket's server has gone")

    def get(self, numbers: range, size: int) -> None:
        there = place(numbers, size)
        self.peer.sendall(_REQUEST.pack(False, there.start, there.stop))
        self.peer.recv_into(self.buffer[: len(numbers) * size], 0, socket.MSG_WAITALL)


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise RuntimeError(otherwise)


class Runs:
    """Makes runs. Every put is of a key that is new."""

    def __init__(self, seconds: float, node: int) -> None:
        self.seconds, self.node, self.next = seconds, node, 0

    def new_batches(self, size: int) -> Iterator[range]:
        while True:
            self.next += BATCHES[size]
            yield range(self.next - BATCHES[size], self.next)

    def write(self, store: Store, size: int, total: int) -> list[range]:
        batches = list(itertools.islice(self.new_batches(size), total // size // BATCHES[size]))
        for batch in batches:
            store.put(batch, size)
        return batches

    def node_seconds(self) -> float:
        threads = Path(f"/proc/{self.node}/task").glob("*/schedstat")
        return sum(int(it.read_text().split()[0]) for it in threads) / 1e9

    def run(self, store: Store, work: str, size: int) -> Run:
        batches = self.new_batches(size)
        store.put(same := next(batches), size)
        if work == "GET":
            store.buffer[:8] = mark = os.urandom(8)
            batches = itertools.cycle(self.write(store, size, RECENT_BYTES))
            store.buffer[:8] = bytes(8)
        seconds, operations = 0.0, 0
        node_before, own_before = self.node_seconds(), time.process_time()
        while seconds < self.seconds:
            batch, began = next(batches), time.perf_counter()
            (store.get if work == "GET" else store.put)(batch, size)
            seconds += time.perf_counter() - began
            operations += len(batch)
            if work != "PUT" and work != "GET":
                store.get(batch if work == "PUT, each read" else same, size)
        require(work != "GET" or store.buffer[:8] == mark, "a value came back wrong")
        return {
            "operations": operations,
            "seconds": seconds,
            "value_bytes": size,
            "node_seconds": self.node_seconds() - node_before,
            "client_seconds": time.process_time() - own_before,
        }

    def presence(self, store: FarKV | Mooncake, size: int) -> Run:
        """Each key is asked for once by each client."""
        batches = [list(map(str, it)) for it in self.write(store, size, RECENT_BYTES)]
        seconds, operations = 0.0, 0
        while seconds < self.seconds:
            count, began = store.new_counter(), time.perf_counter()
            require(all(count(keys) == len(keys) for keys in batches), "a key is missing")
            seconds += time.perf_counter() - began
            operations += sum(map(len, batches))
        return {"operations": operations, "keys": operations, "seconds": seconds}


def start(stack: ExitStack, *command: str | Path) -> subprocess.Popen[str]:
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    return process


def spawn(stack: ExitStack, serve: Callable[[Connection], None]) -> Any:
    """Returns the first thing that the process says."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=serve, args=(far,))
    process.start()
    far.close()
    stack.enter_context(near)
    stack.callback(process.kill)
    return near.recv()


def start_stores(stack: ExitStack, kv_server: str) -> tuple[dict[str, Store], int]:
    """Also returns the node's process."""
    os.environ |= {"MC_TCP_ENABLE_CONNECTION_POOL": "1", "GLOG_minloglevel": "3"}
    package = Path(importlib.import_module("mooncake").__path__[0])
    # With its default lease of 10 s, all that a run has read would block eviction in the next.
    master = [
        "-rpc_address=127.0.0.1",
        "-enable_metric_reporting=false",
        "-default_kv_lease_ttl=500",
    ]
    start(stack, package / "mooncake_master", *master)
    flags = f"--size {STORE_BYTES} --format 2 --when-full evict --transport shm,tcp --log warn"
    node = start(stack, kv_server, *flags.split())
    require(node.stdout is not None and "ready" in node.stdout.readline(), "the node did not start")
    spawn(stack, lend_to_mooncake)
    stores: dict[str, Store] = {
        "FarKV, tcp": FarKV("127.0.0.1", "tcp"),
        "Mooncake Store": Mooncake(),
        "bare socket": Socket(spawn(stack, serve_socket)),
        "FarKV, shm": FarKV("127.0.0.1", "shm"),
        "memcpy": Memcpy(),
    }
    return stores, node.pid


def main() -> None:
    kv_server, rounds, seconds = sys.argv[1:]
    with ExitStack() as stack:
        stores, node = start_stores(stack, kv_server)
        runs, names = Runs(float(seconds), node), list(stores)

        def report(name: str, work: str, size: int, run: Run) -> None:
            case = {"work": work, "keys": "", "pipeline": BATCHES[size], "level": size}
            print(json.dumps([name, case, run]), flush=True)

        for size in BATCHES:
            for store in stores.values():
                runs.write(store, size, STORE_BYTES + RECENT_BYTES)
            for turn, work in itertools.product(range(int(rounds)), ["PUT", "GET"]):
                for name in names[turn:] + names[:turn]:
                    store = stores[name]
                    report(name, work, size, runs.run(store, work, size))
                    if work == "PUT" and isinstance(store, FarKV):
                        for mixed in ["PUT, each read", "PUT, one batch read"][:: (-1) ** turn]:
                            report(name, mixed, size, runs.run(store, mixed, size))
                    if (
                        work == "GET"
                        and size == min(BATCHES)
                        and isinstance(store, FarKV | Mooncake)
                    ):
                        report(name, "presence", size, runs.presence(store, size))


if __name__ == "__main__":
    main()
