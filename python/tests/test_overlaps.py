"""Memory that a call fills is used by no other call, and by no other part of that call."""

import asyncio
import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farkv
from farkv import Call


def test_a_batch_that_fills_a_buffer_it_has_twice_does_nothing(client):
    memory = bytearray(100)
    view = memoryview(memory)
    client.batch([Call.put("a", b"a" * 50), Call.put("b", b"b" * 50)])
    for calls in [
        [Call.get_into("a", memory), Call.get_into("b", memory)],
        [Call.get_into("a", memory)] * 2,
        [Call.get_into("a", view[49:]), Call.get_into("b", view[:50])],
        [Call.get_into("a", memory), Call.get_into("b", np.frombuffer(memory, "u1")[20:70])],
        [Call.get_into("a", [view[:25], view[24:49]])],
        [Call.get_into("a", memory), Call.put("c", view[99:].toreadonly())],
        [Call.put("c", [b"head", memory]), Call.put("d", view[:1]), Call.get_into("a", view[50:])],
    ]:
        with pytest.raises(BufferError, match="same call or batch"):
            client.batch([Call.put("first", b""), *calls], return_exceptions=True)
    assert (sorted(client.scan()), memory) == ([b"a", b"b"], bytes(100))

    calls = [Call.get_into("a", [view[:50], view[60:60]]), Call.get_into("b", view[50:])]
    assert client.batch(calls) == client.batch(calls) == [50, 50]
    client.batch([Call.put("c", [memory, memory]), Call.put("d", view[1:])])
    assert (client.get("c"), client.get("d")) == ((b"a" * 50 + b"b" * 50) * 2, memory[1:])


def test_just_the_batches_that_overlap_are_refused(client):
    view, generator, refused = memoryview(bytearray(400)), random.Random(1), 0
    for _ in range(300):
        starts = generator.sample(range(300), 4)
        spans = [range(at, at + generator.choice([0, 1, 10, 100])) for at in starts]
        kinds = generator.choices([Call.put, Call.get_into], k=4)
        uses = list(zip(kinds, spans, strict=True))
        calls = [kind(str(kind), view[span.start : span.stop]) for kind, span in uses]
        if any(
            Call.get_into in (one[0], other[0]) and set(one[1]) & set(other[1])
            for one, other in itertools.combinations(uses, 2)
        ):
            refused += 1
            with pytest.raises(BufferError):
                client.batch(calls)
        else:
            client.batch(calls)
    assert 50 < refused < 250


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_buffer_is_refused_while_another_thread_fills_it(stoppable, eventually):
    memory = bytearray(5)

    def is_refused(call):
        try:
            call("key", memory)
        except BufferError as error:
            return "another call" in str(error)
        return False

    def fill():
        # The other thread's probe may have the buffer at this moment.
        eventually(lambda: not is_refused(waiting.get_into))

    with (
        farkv.Node("4MiB", lease=3600) as node,
        farkv.Client(node.address, timeout=120) as other,
        farkv.Client(stoppable.address, transport="tcp", timeout=120) as waiting,
        ThreadPoolExecutor() as threads,
    ):
        waiting.put("key", b"value")
        stoppable.stop()
        filled = threads.submit(fill)
        try:
            eventually(lambda: is_refused(other.put))
            assert is_refused(other.get_into)
            if (child := os.fork()) == 0:
                try:
                    os._exit(is_refused(other.put))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0, "the child has no such thread"
        finally:
            stoppable.resume()
        filled.result()
        other.put("key", memory)
        assert other.get("key") == b"value"


def test_tasks_share_a_source_but_not_a_destination(stoppable):
    large, small = bytearray(b"l" * 100_000), bytearray(b"small")

    async def main():
        async with farkv.AsyncClient(stoppable.address, transport="tcp", timeout=120) as client:
            stoppable.stop()
            calls = [client.put("a", large), client.put("b", large), client.get_into("a", large)]
            # A small value is copied at once, which leaves its buffer free.
            calls += [client.put("c", small), client.get_into("none", small)]
            calls += [client.get_into("none", small), client.put("d", small)]
            results = asyncio.gather(*calls, return_exceptions=True)
            await asyncio.sleep(0)
            stoppable.resume()
            refused = [isinstance(it, BufferError) for it in await results]
            assert refused == [False, False, True, False, False, True, True]
            assert await client.get_into("c", large) == 5
            assert large[:6] == b"smalll"

    asyncio.run(main())
