"""Tensors of a real PyTorch. `scripts/test` installs Debian's."""

import array
import random
import warnings

import pytest


@pytest.fixture
def transport():
    """Reading a tensor is the same on each, and importing PyTorch in an emulated guest is slow."""
    return "shm"


@pytest.fixture
def torch():
    with warnings.catch_warnings():
        # Debian's is built for NumPy 1, and several kinds of tensor warn that they are new.
        warnings.simplefilter("ignore")
        import torch

        yield torch


def test_a_tensor_of_any_type_is_its_bytes(client, torch):
    kinds = {it for it in vars(torch).values() if isinstance(it, torch.dtype)}
    kinds = [it for it in kinds if not str(it).startswith(("torch.qint", "torch.quint"))]
    assert {torch.bool, torch.bfloat16, torch.complex64} < set(kinds)
    for kind in kinds:
        value = random.Random(str(kind)).randbytes(96)
        source = torch.tensor(list(value), dtype=torch.uint8).view(kind).view(2, 3, -1)
        client.put("key", source)
        assert client.get("key") == value
        memory = torch.zeros(96, dtype=torch.uint8)
        assert client.get_into("key", memory.view(kind)) == 96
        assert bytes(memory.tolist()) == value


def test_a_contiguous_slice_is_taken_whatever_its_unused_strides(client, torch):
    for cut in [
        lambda pool: pool[2:3, :2],
        lambda pool: pool[1:2, 1:2, 3:4],
        lambda pool: pool[1, 2:3].T,
        lambda pool: pool[3, 1, 2],
        lambda pool: pool[1:1, ::2],
    ]:
        source, target = torch.arange(1.0, 61).view(4, 3, 5), torch.zeros(4, 3, 5)
        client.put("key", cut(source))
        assert client.get("key") == array.array("f", cut(source).flatten().tolist()).tobytes()
        assert client.get_into("key", cut(target)) == 4 * cut(source).numel()
        assert torch.equal(cut(target), cut(source))
        assert target.count_nonzero() == cut(source).numel()


def test_a_parameter_is_stored_and_loaded(client, torch):
    source, target = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    client.put("layer", list(source.parameters()))
    with client.register(target.weight):
        assert client.get_into("layer", list(target.parameters())) == 32
    assert all(map(torch.equal, source.parameters(), target.parameters()))


def test_a_pinned_tensor_is_taken(client, torch, monkeypatch):
    # Pinning needs a GPU. Its one effect on DLPack is this answer, which `__dlpack_device__` asks.
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda *_: True)
    client.put("key", torch.tensor([1, 2], dtype=torch.uint8))
    assert client.get("key") == b"\1\2"


def test_a_tensor_whose_values_are_not_its_bytes_is_refused(client, torch):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    numbers, freed = torch.tensor([1 + 2j]), torch.ones(8)[4:]
    freed.storage().resize_(0)
    client.put("key", b"kept")
    for tensor, words in [
        (numbers.conj(), "resolve_conj"),
        (numbers.conj().imag, "resolve_neg"),
        (torch.ones(2, 3).T, "contiguous"),
        (torch.ones(1).expand(4), "contiguous"),
        (torch.ones(4).to_sparse(), "sparse"),
        (torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "nested"),
        (torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8), "quantized"),
        (torch.ones(4, device="meta"), "CPU"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), "Wrapper"),
        (freed, "no plain bytes"),
    ]:
        for call in (client.put, client.get_into):
            with pytest.raises(BufferError, match=words):
                call("key", tensor)
    assert client.get("key") == b"kept"
