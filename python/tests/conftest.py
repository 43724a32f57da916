"""Every test that takes `node` or `client` runs over each transport in FARKV_TRANSPORTS."""

import os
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
