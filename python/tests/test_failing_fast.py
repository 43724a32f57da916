"""A client that fails fast, and the timeout of each call."""

import asyncio
import inspect
import pickle
import time
from datetime import timedelta

import pytest
from conftest import PATIENCE

import farkv


def goes_on(client):
    try:
        return client.put("key", b"value") > 0
    except farkv.UnavailableError:
        return False


def test_a_client_starts_without_its_node_and_finds_it(transport, eventually):
    with farkv.Node("4MiB", transports=[transport]) as node:
        address = node.address
    settings = {"transport": transport, "timeout": PATIENCE, "fail_fast": True}

    async def get():
        async with farkv.AsyncClient(address, **settings) as tasks:
            return await tasks.get("key")

    with farkv.Client(address, **settings) as client:
        began = time.monotonic()
        with pickle.loads(pickle.dumps(client)) as copy:
            for call in [lambda: client.get("key"), copy.stats, lambda: asyncio.run(get())]:
                with pytest.raises(farkv.UnavailableError, match=address):
                    call()
        assert time.monotonic() - began < PATIENCE / 2
        with farkv.Node("4MiB", listen=address, transports=[transport], lease=3600):
            eventually(lambda: goes_on(client))
            assert asyncio.run(get()) == b"value"


def test_the_variable_is_the_default(monkeypatch):
    with farkv.Node("4MiB") as node:
        address = node.address
    monkeypatch.setenv("FARKV_FAIL_FAST", "1")
    farkv.Client(address).close()
    with pytest.raises(farkv.NotAppliedError):
        farkv.Client(address, fail_fast=False)


ARGUMENTS = {
    "key": "key",
    "keys": ["key"],
    "prefix": "k",
    "value": b"1",
    "version": 1,
    "by": 1,
    "start": 0,
    "ttl": 1,
    "window": 1,
    "calls": [farkv.Call.get("a"), farkv.Call.get("b")],
}


@pytest.mark.parametrize("kind", [farkv.Client, farkv.AsyncClient])
def test_every_call_has_a_timeout_of_its_own(stoppable, kind):
    async def finish(result):
        if inspect.isasyncgen(result):
            return [key async for key in result]
        if inspect.isgenerator(result):
            return list(result)
        return await result if inspect.isawaitable(result) else result

    async def main():
        client = kind(stoppable.address, transport="tcp", timeout=30 * PATIENCE)
        await finish(client.put("key", b"1", timeout=timedelta(seconds=PATIENCE)))
        with pytest.raises(ValueError, match="timeout: must be a finite time"):
            await finish(client.get("key", timeout=-1))
        stoppable.stop()
        names = {name for name in vars(kind) if name[0] != "_"} - {
            "close",
            "register",
            "register_pointer",
        }
        for name in names:
            call, known = getattr(client, name), {**ARGUMENTS, "buffer": bytearray(1)}
            parameters = inspect.signature(call).parameters
            with pytest.raises(ConnectionError):
                await finish(
                    call(**{it: known[it] for it in parameters if it in known}, timeout=0.02)
                )
        stoppable.resume()
        await finish(client.close())
        assert len(names) == 21

    began = time.monotonic()
    asyncio.run(main())
    assert time.monotonic() - began < PATIENCE
