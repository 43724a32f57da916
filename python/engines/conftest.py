"""The adapters, under the engines' own classes and loaders. `scripts/test engines` installs those."""

import subprocess
import sys
from pathlib import Path

import pytest

import farkv

TRANSPORTS = ["shm", "tcp"]


def settings_of(address, transport):
    """A busy machine must not make a miss."""
    return {"server": address, "transport": transport, "namespace": transport, "timeout": 60}


@pytest.fixture(scope="module")
def node(request):
    """Another process has run the module's `store`, over each transport."""
    with farkv.Node("512MiB", format=2, when_full="evict", lease=3600) as node:
        all_settings = [settings_of(node.address, it) for it in TRANSPORTS]
        code = f"from {request.module.__name__} import store\nfor it in {all_settings}: store(it)"
        subprocess.run(
            [sys.executable, "-c", code], cwd=Path(__file__).parent, check=True, timeout=600
        )
        yield node


@pytest.fixture(params=TRANSPORTS)
def settings(request, node):
    return settings_of(node.address, request.param)


@pytest.fixture
def absent():
    """The settings of a store that has gone."""
    with farkv.Node("16MiB") as node:
        return {"server": node.address}
