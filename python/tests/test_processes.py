"""Forks, the GIL, and the installed wheel as a user has it."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from importlib.metadata import files
from pathlib import Path

import pytest

import farkv

ROOT = Path(__file__).parents[2]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_connects_anew_and_leaves_the_parent_alone(node, client, eventually):
    memory = bytearray(b"m" * 300_000)
    registration = client.register(memory)
    client.put("count", b"0")
    if (child := os.fork()) == 0:
        status = 1
        try:
            for _ in range(100):
                client.increment("count")
            status = 0 if client.stats()["clients"] == 2 else 2
            for inherited in (registration, client, node):
                inherited.close()
        finally:
            os._exit(status)
    for _ in range(100):
        client.increment("count")
    assert os.waitpid(child, 0)[1] == 0
    client.put("large", memory)
    assert (client.get("count"), client.get("large")) == (b"200", memory)
    eventually(lambda: client.stats()["clients"] == 1)
    assert client.stats()["fenced_clients"] == 0


def test_other_threads_run_while_a_call_waits():
    serve = "import farkv; node = farkv.Node('4MiB'); print(node.address, flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", serve], stdin=pipe, stdout=pipe) as server:
        try:
            address = server.stdout.readline().decode().strip()
            client = farkv.Client(address, transport="tcp", timeout=120)
            server.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, server.pid, os.WSTOPPED)
            # Only this thread can wake the node, and it needs the GIL for that.
            waker = threading.Thread(
                target=lambda: (time.sleep(0.2), server.send_signal(signal.SIGCONT))
            )
            waker.start()
            assert client.get("key") is None
            waker.join()
        finally:
            server.kill()


def test_the_readme_example_runs_where_libibverbs_is_absent():
    assert not [path for path in files("farkv") if "ibverbs" in path.name or "rdmacm" in path.name]
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    proof = "\ntry: __import__('ctypes').CDLL('libibverbs.so.1')\nexcept OSError: print('absent')"
    hide = 'for it in /usr/lib/*/lib{ibverbs,rdmacm}.so.*.*; do mount --bind /dev/null "$it"; done'
    command = ["unshare", "-rm", "bash", "-c", f'{hide}; exec "$0" -c "$1"']
    output = subprocess.check_output([*command, sys.executable, example + proof], timeout=300)
    assert output.split()[-1] == b"absent"


def test_the_prefix_cache_example_counts_hits_and_names_a_bad_line(tmp_path):
    def replay(text, store="--size=8MiB"):
        (tmp_path / "trace").write_bytes(text.encode())
        example = [sys.executable, ROOT / "python/examples/prefix_cache.py", tmp_path / "trace"]
        return subprocess.run([*example, store], capture_output=True, text=True, check=False)

    lines = [json.dumps({"hash_ids": blocks}) for blocks in ([1, 2, 3], [1, 2, 4], [5, 2], [])]
    report = replay("\ufeff" + "\r\n".join(lines) + "\r\n\r\n").stdout
    assert "25.00% of 8 blocks hit, at most 5 held" in report
    assert report.endswith("exact LRU, 5 blocks: 25.00%\n")
    with farkv.Node("8MiB") as node:
        for _ in range(2):
            report = replay("\n".join(lines), f"--server={node.address}").stdout
            assert "25.00% of 8 blocks hit" in report
    assert "line 2 is no request" in replay(lines[0] + "\n{}").stderr
