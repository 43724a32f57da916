"""Batches that are given as arrays, and batches that are collected later."""

import ctypes
import os
import select

import numpy as np
import pytest

import farkv
from farkv import Call

KEYS = ["a", "b", "c"]


@pytest.mark.parametrize(
    "array", [list, np.array, lambda it: np.array(it, np.uint64), lambda it: np.array(it, np.int32)]
)
def test_values_are_gathered_and_scattered_by_offsets(client, array):
    source, first, second = os.urandom(60_000), bytearray(30_000), bytearray(30_000)
    offsets, sizes = array([0, 30_000, 10_000, 40_000, 20_000, 50_000]), array([10_000] * 6)
    client.batch(Call.put_many(KEYS[:1], source, offsets[:2], sizes[:2]))
    stored = client.batch(Call.put_if_absent_many(KEYS, source, offsets, sizes, touch=True))
    assert [it is None for it in stored] == [True, False, False]
    assert client.get("b") == source[10_000:20_000] + source[40_000:50_000]
    address = ctypes.addressof(ctypes.c_char.from_buffer(first))
    with client.register_pointer(address, len(first)) as registered:
        calls = Call.get_into_many(KEYS, [registered, second], offsets, sizes)
        assert client.batch(calls) == [20_000] * 3
    assert first + second == source
    with pytest.raises(BufferError, match="closed"):
        Call.put("key", registered)


@pytest.mark.parametrize(("offset", "size"), [(8, 3), (19, 2), (-1, 1), (0, -1), (2**62, 2**62)])
def test_a_part_outside_its_buffer_is_refused(offset, size):
    with pytest.raises(BufferError, match=f"{size} bytes at offset {offset} "):
        Call.get_into_many(
            ["key"], [bytearray(10), bytearray(10)], np.array([offset]), np.array([size])
        )


def test_arrays_that_do_not_fit_their_keys_or_overlap_are_refused(client):
    for offsets, sizes in (([0] * 4, [1] * 4), ([0] * 3, [1] * 6), ([], [])):
        with pytest.raises(ValueError, match="3 keys have"):
            Call.put_many(KEYS, b"x", offsets, sizes)
    with pytest.raises(BufferError, match="same call or batch"):
        client.batch(Call.get_into_many(KEYS, bytearray(9), [0, 6, 2], [3, 3, 3]))
    with pytest.raises(ValueError, match="address 0x0"):
        client.register_pointer(0, 1)


def test_batches_that_interleave_may_run_together_unless_they_overlap(stoppable):
    memory = bytearray(1000)

    def calls(first, last=None):
        offsets = [*range(first, 900, 10), last or 900 + first]
        return Call.get_into_many(["key"], memory, offsets, [2] * len(offsets))

    with (
        farkv.Client(stoppable.address, transport="tcp", timeout=120) as client,
        farkv.CompletionQueue(client) as queue,
    ):
        stoppable.stop()
        try:
            assert [queue.submit(calls(it)) for it in (0, 2)] == [0, 1]
            with pytest.raises(BufferError, match="another call"):
                queue.submit(calls(4, 903))
            assert (queue.collect(0.01), len(queue)) == ([], 2)
        finally:
            stoppable.resume()


def test_a_batch_is_collected_through_its_descriptor(client):
    value, buffer = os.urandom(100_000), bytearray(100_000)
    client.put("key", value)
    with farkv.CompletionQueue(client) as queue:
        batches = [[Call.get_into("key", buffer), Call.increment("key")], [Call.touch("key")], []]
        numbers, ended = [queue.submit(it) for it in batches], {}
        while queue:
            assert select.select([queue], [], [], 120)[0]
            ended |= {it.number: it.results for it in queue.collect()}
        assert queue.collect(None) == []
    (length, error), touched, nothing = (ended[it] for it in numbers)
    assert (length, type(error), touched, nothing) == (100_000, farkv.NumberError, [True], [])
    assert buffer == value
