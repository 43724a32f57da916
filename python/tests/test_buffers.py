import array
import ctypes
import mmap
import random

import ml_dtypes
import numpy as np
import pytest

import farkv
from farkv import Call

SIZES = [0, 1, 1000, 131_000, 131_073, 1_000_003]


class OnlyDLPack:
    """Hides a NumPy array's buffer. Debian's PyTorch has no DLPack 1, so no read-only tensors."""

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


@pytest.mark.parametrize("wrap", [lambda it: it, OnlyDLPack])
def test_arrays_and_tensors_of_any_type_and_shape_are_their_bytes(client, wrap):
    source = np.arange(60_000, dtype=np.float32).reshape(3, 4, -1)
    target = np.zeros((4, 4, 5000), dtype=np.float32)
    client.put("key", wrap(source))
    assert client.get_into("key", wrap(target[1:])) == source.nbytes
    assert (target[1:] == source).all()
    assert not target[0].any()
    client.put("key", wrap(source[2:3, :2]))
    assert client.get("key") == source[2, :2].tobytes()
    for scattered in (source[:, ::2], source.T, source[::-1]):
        with pytest.raises(BufferError, match="contiguous"):
            client.put("key", wrap(scattered))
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


def record(base, *kinds, **attributes):
    fields = [(f"Of{number}", kind) for number, kind in enumerate(kinds)]
    return type("Record", (base,), {**attributes, "_fields_": fields})


def test_every_contiguous_buffer_is_filled_and_stored(client):
    kinds = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4]
    kinds += ["M8[ns]", "m8[s]", "c8", "G", ">i4", "S5", "U3", "V7", [("O", "i4"), ("P", "c16")]]
    kinds += [[("weight", ml_dtypes.bfloat16), ("a:b", "u2")]]
    buffers = [(it, it.nbytes) for it in (np.zeros((2, 3), kind) for kind in kinds)]
    buffers += [(np.zeros((), "f8"), 8), (mmap.mmap(-1, 100), 100)]
    for kind in [
        ctypes.c_int32 * 4,
        ctypes.c_double * 2 * 3,
        ctypes.c_char * 5,
        ctypes.c_uint16,
        record(ctypes.Structure, ctypes.c_int8, ctypes.c_float * 2),
        record(ctypes.Structure, ctypes.c_int8, ctypes.c_int64, _pack_=1) * 2,
        record(ctypes.Union, ctypes.c_int8, ctypes.c_int64),
    ]:
        buffers.append((kind(), ctypes.sizeof(kind)))
    for number, (buffer, size) in enumerate(buffers):
        value = random.Random(number).randbytes(size)
        client.put("key", value)
        assert client.get_into("key", buffer) == size
        client.put("copy", buffer)
        assert client.get("copy") == value


def test_a_numpy_scalar_is_its_bytes_and_is_never_filled(client):
    for scalar in [np.float32(1.5), np.int64(-2), np.True_, ml_dtypes.bfloat16(3)]:
        client.put("key", scalar)
        assert client.get("key") == np.array(scalar).tobytes()
        with pytest.raises(BufferError, match="read-only"):
            client.get_into("key", scalar)
    with pytest.raises(TypeError, match="not str"):
        client.put("key", np.str_("text"))


def test_objects_and_pointers_are_refused_wherever_they_are(client):
    number, pointer = ctypes.c_int64, ctypes.c_void_p
    records = np.zeros(2, [("name", "O"), ("count", "i8")])
    union = record(ctypes.Union, number, pointer)()
    client.put("key", b"\1" * 8)
    for buffer in [
        records,
        records[0],
        records[["count"]],
        memoryview(records),
        np.zeros(2, [("outer", [("inner", "O", 2)]), ("count", "i8")]),
        np.zeros(2, [("name", "O"), ("weight", ml_dtypes.bfloat16)]),
        np.array(["a string too long to be kept in place"], np.dtypes.StringDType()),
        memoryview(bytearray(8)).cast("P"),
        pointer(1),
        ctypes.pointer(number()),
        (ctypes.py_object * 2)(1, 2),
        (ctypes.c_char_p * 2)(),
        (ctypes.c_wchar_p * 2)(),
        (ctypes.CFUNCTYPE(None) * 2)(),
        record(ctypes.Structure, ctypes.POINTER(number), number)(),
        record(ctypes.Structure, ctypes.c_int8, ctypes.POINTER(number), _pack_=1)(),
        record(record(ctypes.Structure, pointer), number)(),
        union,
        memoryview(union),
    ]:
        for call in (client.put, client.get_into):
            with pytest.raises(TypeError, match="objects or pointers"):
                call("key", buffer)
    assert client.get("key") == b"\1" * 8
