import asyncio
import gc
import os
import random

import pytest

import farkv
from farkv import Call


def run(node, test):
    async def main():
        async with farkv.AsyncClient(node.address, timeout=120) as client:
            await test(client)

    asyncio.run(main())


def test_every_call_has_its_coroutine(node):
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(farkv.AsyncClient) == public(farkv.Client)

    async def test(client):
        first = await client.put_if_absent("key", b"1", ttl=3600)
        second = await client.compare_and_swap("key", first, b"2")
        assert await client.get_versioned("key") == (b"2", second)
        assert await client.expire("key", 3600)
        assert (await client.increment("key"), await client.get("key")) == (3, b"3")
        assert await client.increment_within("key", 1, 5) == 4
        assert (await client.metadata("key")).ttl > 3000
        assert await client.count_leading(["key", "key", "other", "key"]) == 2
        assert await client.count_leading(["key", "other"], touch=True) == 1
        assert (await client.touch("key"), await client.get_range("key", 0, 1)) == (True, b"4")
        assert [key async for key in client.scan()] == [b"key"]
        assert await client.batch([Call.delete("key"), Call.get("key")]) == [True, None]
        assert not await client.contains("key")
        assert not await client.delete("key")
        with pytest.raises(farkv.SizeError):
            await client.get("")

        value, buffer = random.Random(1).randbytes(500_000), bytearray(500_000)
        with await client.register(buffer):
            await client.put("large", value)
            assert await client.get_into("large", buffer) == len(value)
        assert (buffer, await client.get("large")) == (value, value)
        assert (await client.stats())["keys"] == 1
        await client.put("other", b"")
        assert (await client.delete_prefix("la"), await client.clear()) == (1, 1)

    run(node, test)


def test_a_thousand_tasks_connect_once_and_lose_no_update(node):
    async def main():
        client = farkv.AsyncClient(node.address, timeout=120)
        sums = await asyncio.gather(*(client.increment(str(task % 50)) for task in range(1000)))
        assert sorted(sums) == sorted(list(range(1, 21)) * 50)
        assert (await client.stats())["clients"] == 1
        await client.close()

    asyncio.run(main())


def test_nothing_writes_to_a_buffer_after_its_task_was_cancelled(node):
    async def test(client):
        await client.put("key", b"x" * 2_000_000)
        for _ in range(3):
            buffer = bytearray(2_000_000)
            tasks = [asyncio.create_task(client.get_into("key", buffer))]
            tasks += [asyncio.create_task(client.get("key"))]
            await asyncio.sleep(0)
            cancelled = [task.cancel() for task in tasks]
            await asyncio.wait(tasks)
            assert [task.cancelled() for task in tasks] == cancelled
            buffer[:] = bytes(len(buffer))
            assert await client.get("key") == b"x" * 2_000_000
            assert not any(buffer)

    run(node, test)


def test_a_client_serves_one_loop_after_another_and_leaks_no_descriptor(node):
    client = farkv.AsyncClient(node.address, timeout=120)
    counts = []
    for expected in range(1, 41):
        assert asyncio.run(client.increment("count")) == expected
        gc.collect()
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] < counts[5] + 20
