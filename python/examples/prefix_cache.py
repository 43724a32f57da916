"""Replays a trace of LLM requests against an evicting store, as a prefix cache would use it.

Each line of the trace is a JSON object whose "hash_ids" names a request's blocks in order, as in
the traces that kvcache-ai/Mooncake published. A request reads the leading blocks that are present,
which are its hits, and writes the rest. With --server, that pushes other keys out of the store.

    python prefix_cache.py conversation_trace.jsonl --size 173MiB --lru 10000
"""

import argparse
import json
import secrets
import sys
from collections import OrderedDict
from contextlib import ExitStack
from pathlib import Path

import farkv


def read_trace(path: Path) -> list[list[str]]:
    requests = []
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                blocks = json.loads(line)["hash_ids"]
                if not isinstance(blocks, list):
                    raise TypeError("hash_ids is no list")
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"line {number} is no request: {error!r}") from None
            requests.append([f"block:{block}" for block in blocks])
    return requests


def replay(client: farkv.Client, requests: list[list[str]], block_bytes: int) -> tuple[int, int]:
    """Returns the hits, and the most blocks that the store held after any request."""
    memory = memoryview(bytearray(block_bytes * max(map(len, requests))))
    blocks = [memory[at : at + block_bytes] for at in range(0, len(memory), block_bytes)]
    # In a running store, an earlier replay's blocks must not count as hits.
    hits, most, prefix = 0, 0, f"replay:{secrets.token_hex(4)}:"
    with client.register(memory):
        for request in requests:
            keys = [prefix + key for key in request]
            present = keys[: client.count_leading(keys, touch=True)]
            lengths = client.batch(map(farkv.Call.get_into, present, blocks))
            # A block may have been evicted since it was counted.
            found = lengths.index(None) if None in lengths else len(lengths)
            client.batch(map(farkv.Call.put, keys[found:], blocks[found:]))
            hits += found
            most = max(most, int(client.stats()["keys"]))
    return hits, most


def exact_lru(requests: list[list[str]], room: int) -> int:
    cache: OrderedDict[str, None] = OrderedDict()
    hits = 0
    for keys in requests:
        hits += next((at for at, key in enumerate(keys) if key not in cache), len(keys))
        for key in keys:
            cache[key] = None
            cache.move_to_end(key)
            if len(cache) > room:
                cache.popitem(last=False)
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    store = parser.add_mutually_exclusive_group()
    store.add_argument("--size", default="173MiB", help="of its own node (default: %(default)s)")
    store.add_argument("--server", help="a running node or cluster to use in place of that")
    parser.add_argument("--block-bytes", type=int, default=16384, help="(default: %(default)s)")
    parser.add_argument("--transport", choices=["auto", "rdma", "shm", "tcp"], default="auto")
    parser.add_argument("--lru", type=int, help="room of the exact LRU (default: the most held)")
    arguments = parser.parse_args()
    if arguments.block_bytes < 1:
        parser.error("--block-bytes must be at least 1")
    try:
        requests = read_trace(arguments.trace)
        if not (total := sum(map(len, requests))):
            raise ValueError("the trace has no blocks")
        with ExitStack() as stack:
            server = arguments.server
            if server is None:
                node = farkv.Node(arguments.size, format=2, when_full="evict")
                server = stack.enter_context(node).address
            client = stack.enter_context(farkv.Client(server, transport=arguments.transport))
            hits, most = replay(client, requests, arguments.block_bytes)
    except (OSError, ValueError, farkv.FarKVError) as error:
        sys.exit(f"prefix_cache: {error}")
    room = arguments.lru or most
    name = arguments.server or arguments.size
    print(f"FarKV, {name}: {hits / total:.2%} of {total} blocks hit, at most {most} held")
    print(f"exact LRU, {room} blocks: {exact_lru(requests, room) / total:.2%}")


if __name__ == "__main__":
    main()
