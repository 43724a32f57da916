import array
import random

import numpy as np
import pytest

import farkv
from farkv import Call

SIZES = [0, 1, 1000, 131_000, 131_073, 1_000_003]


class Tensor:
    """Offers DLPack and no buffer, as a PyTorch tensor does."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("size", SIZES)
def test_a_value_is_gathered_from_a_list_and_spread_over_another(client, size):
    value = random.Random(size).randbytes(size)
    client.put("key", [value[: size // 3], b"", memoryview(value)[size // 3 :]])
    assert client.get("key") == value
    parts = [bytearray(size // 7), bytearray(), bytearray(size - size // 7 + 5)]
    assert client.get_into("key", parts) == size
    assert b"".join(parts) == value + bytes(5)
    assert client.get_into("absent", parts) is None


@pytest.mark.parametrize("wrap", [lambda it: it, Tensor])
def test_arrays_and_tensors_of_any_type_and_shape_are_their_bytes(client, wrap):
    source = np.arange(60_000, dtype=np.float32).reshape(3, 4, -1)
    target = np.zeros((4, 4, 5000), dtype=np.float32)
    client.put("key", wrap(source))
    assert client.get_into("key", wrap(target[1:])) == source.nbytes
    assert (target[1:] == source).all()
    assert not target[0].any()
    with pytest.raises(BufferError, match="contiguous"):
        client.put("key", wrap(source[:, ::2]))
    target.flags.writeable = False
    with pytest.raises(BufferError, match="read-only"):
        client.get_into("key", wrap(target))


def test_what_has_no_room_or_no_bytes_is_refused(client):
    client.put("key", array.array("i", range(100)))
    with pytest.raises(farkv.BufferTooSmallError, match=r"400 bytes.* 399") as caught:
        client.get_into("key", bytearray(399))
    assert caught.value.needed == 400
    with pytest.raises(BufferError, match="read-only"):
        client.get_into("key", bytes(400))
    with pytest.raises(TypeError, match="objects"):
        client.get_into("key", np.empty(100, dtype=object))


def test_registered_memory_serves_batches_and_is_let_go(client):
    size = 300_000
    memory = bytearray(random.Random(1).randbytes(3 * size) + bytes(3 * size))
    with client.register(memory), memoryview(memory) as view:
        blocks = [view[at : at + size] for at in range(0, len(view), size)]
        client.batch(map(Call.put, "abc", blocks))
        assert client.batch(map(Call.get_into, "abc", blocks[3:])) == [size] * 3
        del blocks
    assert memory[: 3 * size] == memory[3 * size :]
    memory.clear()
