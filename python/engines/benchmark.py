"""Runs LMCache's own benchmark on FarKV and on Valkey, each full, and prints the medians.

    benchmark.py KV-SERVER VALKEY-SERVER

`scripts/bench engines` starts it. LMCache's wheel lacks the native half of its Mooncake adapter.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import redis

import farkv

ROUNDS, STORE_MIB = 5, 1024
WORK = "--no-skip-verify --num-keys 16 --in-flight 2 --data-size-kb 1024 --rounds 8"
PLUGIN = {"type": "plugin", "module_path": "farkv.lmcache", "class_name": "Adapter"}
ADAPTERS: dict[str, dict[str, object]] = {
    "FarKV, shm": {**PLUGIN, "adapter_params": {"transport": "shm"}},
    "FarKV, tcp": {**PLUGIN, "adapter_params": {"transport": "tcp"}},
    "Valkey, resp": {"type": "resp", "host": "127.0.0.1", "port": 6379},
    "Valkey, valkey": {"type": "valkey", "startup_nodes": "127.0.0.1:6379"},
}


def fill(name: str) -> None:
    """Pushes the last run's keys out, so that every block is sent again."""
    keys, value = [f"{time.time()}:{it}" for it in range(STORE_MIB * 5 // 4)], bytes(1 << 20)
    with farkv.Client() as client, redis.Redis() as peer:
        if name.startswith("FarKV"):
            client.delete_prefix("lmcache/")
            client.batch(farkv.Call.put(key, value) for key in keys)
        else:
            for key in keys:
                peer.set(key, value)


def run(name: str) -> list[float]:
    """The MB a second of storing and of loading."""
    fill(name)
    command = [str(Path(sys.executable).with_name("lmcache")), "bench", "l2", *WORK.split()]
    command += ["--l2-adapter", json.dumps(ADAPTERS[name])]
    report = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    stored, _, loaded = re.findall(r"Total success: +(\d+)", report)
    if "data verified OK" not in report or {stored, loaded} != {str(16 * 2 * 8)}:
        sys.exit(f"{name} lost a block:\n{report}")
    return [float(it) for it in re.findall(r"Throughput avg \(MB/s\): +([\d.]+)", report)[::2]]


def main() -> None:
    kv_server, valkey = sys.argv[1:]
    with ExitStack() as stack:
        node = f"--size {STORE_MIB}MiB --format 2 --when-full evict --transport shm,tcp --log warn"
        peer = f"--bind 127.0.0.1 --maxmemory {STORE_MIB}mb --maxmemory-policy allkeys-lru"
        for command in ([kv_server, *node.split()], [valkey, *peer.split(), "--save", ""]):
            stack.callback(
                stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)).kill
            )
        time.sleep(1)
        rounds = [{name: run(name) for name in ADAPTERS} for _ in range(ROUNDS)]
    print("| MB a second | store | load |\n|---|---|---|")
    for name in ADAPTERS:
        columns = zip(*(it[name] for it in rounds), strict=True)
        cells = [f"{statistics.median(it):.0f} ({min(it):.0f}-{max(it):.0f})" for it in columns]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
