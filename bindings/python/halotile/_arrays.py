"""Runs an op on DLPack arrays where they lie."""

import ctypes
from typing import Any

from halotile import _abi
from halotile._abi import check, library
from halotile._program import Builder, Program, Ref, dense_strides
from halotile._stream import LEGACY_DEFAULT_STREAM, Stream

READ_ONLY = 1

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _abi.Tensor),
    )


class _Borrowed:
    """The capsule is never marked as used, so it frees the array's export when it goes."""

    def __init__(self, array: Any, name: str, stream: Stream) -> None:
        kind, index = array.__dlpack_device__()
        device = (_abi.CPU, 0) if kind in (_abi.CPU, _abi.CUDA_HOST) else (int(kind), index)
        if device != stream.device:
            raise _abi.InvalidArgument(
                f"{name} is on DLPack device {device}, but the stream is on {stream.device}; "
                "move it there"
            )
        # Naming our stream makes the array's library put its own work first.
        order = {} if device[0] == _abi.CPU else {"stream": stream.cuda_stream}
        try:
            self.capsule = array.__dlpack__(**order, max_version=(1, 0))
        except TypeError:
            self.capsule = array.__dlpack__(**order)
        label = _capsule_name(self.capsule)
        address = _capsule_pointer(self.capsule, label)
        self.tensor, self.is_read_only = _abi.Tensor.from_address(address), False
        if label == b"dltensor_versioned":
            versioned = _Versioned.from_address(address)
            self.tensor, self.is_read_only = versioned.tensor, bool(versioned.flags & READ_ONLY)
        self.address = (self.tensor.data or 0) + self.tensor.byte_offset

    def ref(self, slot: int) -> Ref:
        tensor = self.tensor
        shape = tuple(tensor.shape[: tensor.rank])
        strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else dense_strides(shape)
        return Ref(slot, shape, strides, tensor.dtype)


def _is_output(op: str, name: str) -> bool:
    if op.endswith("backward"):
        return name == "sums" or (
            name[0] == "d" and name not in ("dy", "dout", "dsum", "dx_residual")
        )
    return name in ("y", "c", "out", "lse", "sum", "state", "per_sample", "total") or (
        name == "stats" and op != "group_norm_apply"
    )


def _stream_beside(array: Any) -> Stream:
    kind, index = array.__dlpack_device__()
    return Stream(index, LEGACY_DEFAULT_STREAM) if kind == _abi.CUDA else Stream(immediate=1)


def run(op: str, /, stream: Stream | None = None, **arguments: Any) -> None:
    """Runs `ht_<op>` and waits for it.

    The arguments are the fields of the op's args and desc, as its header gives them. Each tensor,
    outputs included, is a DLPack array of any strides, and is not copied:

        halotile.run("conv2d_forward", x=x, weight=w, y=y, pad_top=1, pad_bottom=1)

    By default the op runs where its arrays are: on every core, or on the GPU's default stream.
    """
    arrays = {name: value for name, value in arguments.items() if hasattr(value, "__dlpack__")}
    numbers = {
        name: value for name, value in arguments.items() if name not in arrays and value is not None
    }
    for name, value in numbers.items():
        if not hasattr(value, "__float__"):
            raise TypeError(
                f"{name} is a {type(value).__name__}, but must be a number or a DLPack array, "
                "such as NumPy's"
            )
    stream = stream or (
        _stream_beside(next(iter(arrays.values()))) if arrays else Stream(immediate=1)
    )
    borrowed = {name: _Borrowed(array, name, stream) for name, array in arrays.items()}
    for name, each in borrowed.items():
        if each.is_read_only and _is_output(op, name):
            raise _abi.InvalidArgument(f"{name} is read-only, but {op} writes it; pass a copy")

    builder = Builder(len(borrowed))
    refs = {name: each.ref(slot) for slot, (name, each) in enumerate(borrowed.items(), start=1)}
    builder.call(op, **refs, **numbers)
    program = Program(builder, stream.device)
    addresses = [each.address for each in borrowed.values()]
    size, memory = program.memory_bytes(addresses, stream), ctypes.c_void_p()
    check(library.ht_allocate(_abi.Device(*stream.device), size, ctypes.byref(memory)))
    try:
        check(program.try_to_queue(addresses, memory.value or 0, size, stream))
        stream.sync()
    finally:
        library.ht_free(_abi.Device(*stream.device), memory)
