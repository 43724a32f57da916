"""One run of the benchmark's Python row. `scripts/bench` starts the server, and reads the JSON."""

import json
import os
import sys
import time
from collections.abc import Callable

import redis

import farkv

KEYS = 8


def operations(store: str, address: str, value: bytes) -> dict[str, Callable[[str], object]]:
    if store == "farkv":
        client, buffer = farkv.Client(address, transport="shm"), bytearray(len(value))
        return {
            "PUT": lambda key: client.put(key, value),
            "GET": client.get,
            "GET into": lambda key: client.get_into(key, buffer),
        }
    peer = redis.Redis(unix_socket_path=address, socket_read_size=1 << 20)
    return {"PUT": lambda key: peer.set(key, value), "GET": peer.get, "GET into": peer.get}


def main() -> None:
    store, address, work, value_bytes, seconds = sys.argv[1:]
    value = os.urandom(int(value_bytes))
    calls = operations(store, address, value)
    for number in range(KEYS):
        calls["PUT"](str(number))
        calls[work](str(number))
    if calls["GET"]("0") != value:
        sys.exit("the value came back wrong")
    start, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < float(seconds):
        calls[work](str(done % KEYS))
        done += 1
    print(json.dumps({"operations": done, "seconds": elapsed}))


if __name__ == "__main__":
    main()
