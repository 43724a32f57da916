"""Ctrl-C and cancellation, on a node that is stopped."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

import farkv
from farkv import Call

DEADLINE = 120
SOON = DEADLINE / 4
LARGE = b"x" * 1_000_000


@contextmanager
def ctrl_c(handler=signal.default_int_handler):
    """Sends SIGINT once the block has had time to start waiting, and expects it to end soon."""
    earlier, started = signal.signal(signal.SIGINT, handler), time.monotonic()
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, earlier)
    assert time.monotonic() - started < SOON


def connect(node, transport="tcp", kind=farkv.Client):
    return kind(node.address, transport=transport, timeout=DEADLINE)


CALLS = {
    "get": lambda client: client.get("key"),
    "put": lambda client: client.put("other", LARGE),
    "increment": lambda client: client.increment("count"),
    "batch": lambda client: client.batch([Call.get("key")] * 200, return_exceptions=True),
    "count_leading": lambda client: client.count_leading(["key"]),
    "scan": lambda client: list(client.scan()),
    "stats": lambda client: client.stats(),
    "delete_prefix": lambda client: client.delete_prefix("other"),
}


@pytest.mark.parametrize(
    ("over", "name"), [*(("tcp", name) for name in CALLS), ("shm", "put"), ("shm", "stats")]
)
def test_ctrl_c_ends_a_call_and_the_client_goes_on(stoppable, over, name):
    with connect(stoppable, over) as client:
        client.put("key", b"value")
        stoppable.stop()
        with pytest.raises(KeyboardInterrupt), ctrl_c():
            CALLS[name](client)
        stoppable.resume()
        assert client.get("key") == b"value"


def test_ctrl_c_ends_connecting(stoppable):
    stoppable.stop()
    with pytest.raises(KeyboardInterrupt), ctrl_c():
        connect(stoppable)


def test_buffers_are_left_alone_after_ctrl_c(stoppable):
    with connect(stoppable) as client:
        client.put("key", LARGE)
        buffer = bytearray(len(LARGE))
        for call in (client.get_into, client.put):
            client.get_into("key", buffer)
            stoppable.stop()
            with pytest.raises(KeyboardInterrupt), ctrl_c():
                call("key", buffer)
            buffer[:] = bytes(len(buffer))
            stoppable.resume()
            assert client.get("key") == LARGE
            assert not any(buffer)
        buffer.clear()


def test_a_handler_that_does_not_raise_runs_during_the_call_and_may_use_the_client(stoppable):
    with connect(stoppable) as client:
        client.batch([Call.put("outer", b"1"), Call.put("inner", b"2")])
        values = []

        def handle(*_):
            stoppable.resume()
            values.append(client.get("inner"))

        stoppable.stop()
        with ctrl_c(handle):
            values.append(client.get("outer"))
        assert values == [b"2", b"1"]


def test_cancelled_tasks_end_soon_and_leave_their_buffers_alone(stoppable):
    buffers = [bytearray(len(LARGE)) for _ in range(20)]

    async def main():
        async with connect(stoppable, kind=farkv.AsyncClient) as client:
            await client.put("key", LARGE)
            stoppable.stop()
            calls = [client.get_into("key", it) for it in buffers]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 0.1)
            stoppable.resume()
            assert await client.get("key") == LARGE

    started = time.monotonic()
    asyncio.run(main())
    assert time.monotonic() - started < SOON
    assert buffers == [bytes(len(LARGE))] * 20


PROGRAM = """
import asyncio, signal, sys, time, farkv

signal.signal(signal.SIGINT, signal.default_int_handler)
settings = dict(address=sys.argv[1], transport="tcp", timeout=float(sys.argv[2]))

def pause():
    input("connected\\n")
    print("calling")

def blocking(call):
    with farkv.Client(**settings) as client:
        client.put("key", b"value")
        pause()
        call(client)

async def tasks(call):
    async with farkv.AsyncClient(**settings) as client:
        await client.put("key", b"value")
        pause()
        await call(client)
"""


@pytest.mark.parametrize(
    "last_line",
    [
        "blocking(lambda it: it.get('key'))",
        "blocking(lambda it: time.sleep(3600))",
        "client = farkv.Client(**settings); pause(); client.put('key', b'')",
        "asyncio.run(tasks(lambda it: it.get('key')))",
        "asyncio.run(tasks(lambda it: it.get_into('key', bytearray(5))))",
        "asyncio.run(tasks(lambda it: it.clear()))",
        "asyncio.run(tasks(lambda _: farkv.AsyncClient(**settings).get('key')))",
    ],
)
def test_ctrl_c_ends_a_program_with_its_usual_traceback(stoppable, last_line):
    command = [sys.executable, "-uc", PROGRAM + last_line, stoppable.address, str(DEADLINE)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as program:
        try:
            assert program.stdout.readline() == "connected\n"
            stoppable.stop()
            print(file=program.stdin, flush=True)
            assert program.stdout.readline() == "calling\n"
            time.sleep(0.1)
            program.send_signal(signal.SIGINT)
            errors = program.communicate(timeout=SOON)[1]
        finally:
            program.kill()
    assert errors.startswith("Traceback"), errors
    assert errors.endswith("\nKeyboardInterrupt\n"), errors
    assert program.returncode == -signal.SIGINT
