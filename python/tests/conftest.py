"""Every test that takes `node` or `client` runs over each transport in FARKV_TRANSPORTS."""

import os
import signal
import subprocess
import sys
import time

import pytest

import farkv

PATIENCE = 120


@pytest.fixture(params=os.environ.get("FARKV_TRANSPORTS", "shm,tcp").split(","))
def transport(request):
    return request.param


@pytest.fixture
def node(transport):
    with farkv.Node("32MiB", transports=[transport], lease=3600) as node:
        yield node


@pytest.fixture
def client(node, transport):
    with farkv.Client(node.address, transport=transport, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def eventually():
    def wait(holds):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait


class Stoppable:
    """A node in a process of its own."""

    def __init__(self, process):
        self.process = process
        self.address = process.stdout.readline().strip()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def stoppable():
    serve = "import farkv; it = farkv.Node('32MiB', lease=3600); print(it.address); input()"
    command, pipe = [sys.executable, "-uc", serve], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield Stoppable(process)
        finally:
            process.kill()
