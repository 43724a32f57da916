"""What the native half needs to know of NumPy, ctypes and PyTorch. It imports none of them."""

import re
import sys
from typing import Any

_FIELD_NAME = re.compile(":[^:]*:")
# PEP 3118's object, pointers and function, and ctypes' strings. Zf, Zd and Zg are complex numbers.
_POINTER_CODE = re.compile("[OP&Xz]|Z(?![fdg])")


def check_no_pointers(buffer: Any, item_format: str) -> None:
    """Refuses a buffer that holds addresses. Stored, they mean nothing; overwritten, they crash.

    The format alone does not tell. NumPy shows a field that a view leaves out as padding, and
    ctypes shows a union or a packed structure as bytes. So the owner's type is asked too.
    """
    owner = buffer.obj if isinstance(buffer, memoryview) else buffer
    if (
        _POINTER_CODE.search(_FIELD_NAME.sub("", item_format))
        or getattr(getattr(owner, "dtype", None), "hasobject", False)
        or _is_ctypes_with_pointers(type(owner))
    ):
        raise TypeError(
            f"this {type(owner).__name__} holds objects or pointers, not plain bytes;"
            " serialise it, or pass the memory that it points to"
        )


def _is_ctypes_with_pointers(kind: Any) -> bool:
    if (ctypes := sys.modules.get("ctypes")) is None:
        return False
    if issubclass(kind, ctypes.Array):
        return _is_ctypes_with_pointers(kind._type_)
    if issubclass(kind, (ctypes.Structure, ctypes.Union)):
        fields = (field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
        return any(_is_ctypes_with_pointers(field[1]) for field in fields)
    if issubclass(kind, ctypes._SimpleCData):
        return _POINTER_CODE.match(kind._type_) is not None
    return issubclass(kind, (ctypes._Pointer, ctypes._CFuncPtr))


def dlpack_capsule(tensor: Any) -> object:
    """A tensor's DLPack capsule, of version 1 if the producer has that.

    The capsule says where the memory is. `__dlpack_device__` is not asked, because PyTorch's
    disagrees with the capsule about pinned memory.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        tensor = _as_bytes(tensor, torch)
    try:
        return tensor.__dlpack__(max_version=(1, 0))
    except TypeError:
        return tensor.__dlpack__()


def _as_bytes(tensor: Any, torch: Any) -> Any:
    """A PyTorch tensor's memory as a flat tensor of bytes, which every version can export.

    DLPack cannot say that a tensor's values differ from its memory, and PyTorch exports some such
    tensors all the same. So they are refused here.
    """
    if not tensor.is_cpu:
        raise BufferError("the tensor is not in the CPU's memory; use .cpu()")
    if tensor.is_conj():
        raise BufferError("the tensor is lazily conjugated; use .resolve_conj()")
    if tensor.is_neg():
        raise BufferError("the tensor is lazily negated; use .resolve_neg()")
    if tensor.is_quantized:
        raise BufferError("the tensor is quantized, and its bytes lack the scale; use .int_repr()")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise BufferError("the tensor is sparse, nested or opaque; pass a dense one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BufferError(f"a {type(tensor).__name__} computes its values; pass a plain tensor")
    if not tensor.is_contiguous():
        raise BufferError("the tensor is not C-contiguous; use .contiguous()")
    try:
        # This checks the bounds too: a storage can be freed under its tensor, as FSDP does.
        return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    except RuntimeError as error:
        raise BufferError(f"the tensor has no plain bytes: {error}") from None
