"""Several ops that are described once, and then run on any addresses in one call."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int64, c_void_p
from typing import Any, NamedTuple

from halotile import _abi
from halotile._abi import bytes_each, check, library
from halotile._stream import Stream

Sizes = tuple[int, ...]
SCRATCH_SLOT = 0
ALIGNMENT = 256


def dense_strides(shape: Sizes, order: Sizes | None = None) -> Sizes:
    """`order` lists the dimensions from the slowest in memory to the fastest."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step = step * shape[dim]
    return tuple(strides)


class Ref(NamedTuple):
    """A view of the memory that will be given for a slot."""

    slot: int
    shape: Sizes
    strides: Sizes
    dtype: int
    offset: int = 0  # in bytes

    def permute(self, *order: int) -> "Ref":
        return self._replace(
            shape=tuple(self.shape[dim] for dim in order),
            strides=tuple(self.strides[dim] for dim in order),
        )

    def _with(self, dim: int, count: int, shape: Sizes, strides: Sizes) -> "Ref":
        return self._replace(
            shape=self.shape[:dim] + shape + self.shape[dim + count :],
            strides=self.strides[:dim] + strides + self.strides[dim + count :],
        )

    def split(self, dim: int, parts: int) -> "Ref":
        """That dimension as [parts, the rest]."""
        size, stride = self.shape[dim] // parts, self.strides[dim]
        return self._with(dim, 1, (parts, size), (size * stride, stride))

    def pick(self, dim: int, index: int) -> "Ref":
        moved = self.offset + index * self.strides[dim] * bytes_each(self.dtype)
        return self._with(dim, 1, (), ())._replace(offset=moved)

    def merges(self, dim: int) -> bool:
        outer, inner = self.shape[dim : dim + 2]
        return outer == 1 or inner == 1 or self.strides[dim] == inner * self.strides[dim + 1]

    def merge(self, dim: int) -> "Ref":
        """That dimension and the next as one."""
        outer, inner = self.shape[dim : dim + 2]
        return self._with(dim, 2, (outer * inner,), (self.strides[dim if inner == 1 else dim + 1],))

    def has_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1


class Builder:
    """Collects the steps of a program. Its slots are the scratch, the inputs, then the outputs."""

    def __init__(self, input_count: int) -> None:
        self.steps: list[tuple[str, dict[str, Any]]] = []
        self.slot_count = 1 + input_count
        self.scratch_ends: list[int] = [0]
        self._top = 0

    def call(self, op: str, /, **fields: Any) -> None:
        """Fields are those of the op's args and of its desc."""
        self.steps.append((op, fields))

    def output(self, shape: Sizes, dtype: int, order: Sizes | None = None) -> Ref:
        self.slot_count += 1
        return Ref(self.slot_count - 1, shape, dense_strides(shape, order), dtype)

    def scratch(self, shape: Sizes, dtype: int) -> Ref:
        start = self._top
        self._top += (math.prod(shape) * bytes_each(dtype) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        self.scratch_ends.append(self._top)
        return Ref(SCRATCH_SLOT, shape, dense_strides(shape), dtype, start)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Scratch that is taken inside is used again afterwards."""
        top = self._top
        yield
        self._top = top

    def copied(self, ref: Ref, dtype: int) -> Ref:
        copy = self.scratch(ref.shape, dtype)
        self.call("copy", x=ref, y=copy)
        return copy

    def rows(self, ref: Ref, dtype: int) -> Ref:
        """The tensor in that dtype and with a last stride of 1, which is what kernels are fast
        on."""
        return ref if ref.dtype == dtype and ref.has_rows() else self.copied(ref, dtype)

    @contextmanager
    def writing(self, ref: Ref | None, *dtypes: int) -> Iterator[Ref | None]:
        """Likewise for an output, which may have any of the dtypes."""
        if ref is None or (ref.dtype in dtypes and ref.has_rows()):
            yield ref
            return
        target = self.scratch(ref.shape, ref.dtype if ref.dtype in dtypes else dtypes[0])
        yield target
        self.call("copy", x=target, y=ref)

    def slots_used(self) -> set[int]:
        return {
            each.slot
            for _, fields in self.steps
            for each in fields.values()
            if isinstance(each, Ref)
        }


def _describe(name: str, fields: dict[str, Any], device: tuple[int, int]) -> Any:
    ref = fields.pop(name, None)
    if ref is None:
        return None
    if not isinstance(ref, Ref):
        raise TypeError(f"{name} is {ref!r}, but must be an array")
    array = c_int64 * len(ref.shape)
    return ctypes.pointer(
        _abi.Tensor(
            ref.slot,
            device,
            len(ref.shape),
            ref.dtype,
            array(*ref.shape),
            array(*ref.strides),
            ref.offset,
        )
    )


def _fill(struct: Any, fields: dict[str, Any], device: tuple[int, int]) -> Any:
    """Takes from `fields` those of the struct, and of the structs that it points to."""
    made = struct(ctypes.sizeof(struct))
    for name, kind in struct._fields_[1:]:
        if kind is _abi.TensorPointer:
            setattr(made, name, _describe(name, fields, device))
        elif name in ("desc", "frame"):
            setattr(made, name, ctypes.pointer(_fill(kind._type_, fields, device)))
        elif name in fields:
            value = fields.pop(name)
            setattr(made, name, value)
            if (
                isinstance(value, int)
                and isinstance(getattr(made, name), int)
                and getattr(made, name) != value
            ):
                raise _abi.InvalidArgument(f"{name} is {value}, which is far out of range")
    return made


def _arguments(op: str, given: dict[str, Any], device: tuple[int, int]) -> Any:
    if op not in _abi.OPS:
        raise _abi.InvalidArgument(
            f"op is {op!r}, but must be one of {', '.join(sorted(_abi.OPS))}"
        )
    fields, kind = dict(given), _abi.OPS[op]
    if isinstance(kind, tuple):
        made = (_abi.TensorPointer * len(kind))(*(_describe(name, fields, device) for name in kind))
    else:
        made = _fill(kind, fields, device)
    if fields:
        raise TypeError(f"{op} takes no {min(fields)}; the header of ht_{op} names what it takes")
    return made


class Program:
    def __init__(self, builder: Builder, device: tuple[int, int]) -> None:
        self._args = [_arguments(op, fields, device) for op, fields in builder.steps]
        steps = [
            _abi.Step(op.encode(), ctypes.addressof(args))
            for (op, _), args in zip(builder.steps, self._args, strict=True)
        ]
        self._sequence = byref(
            _abi.new(
                "sequence",
                step_count=len(steps),
                steps=(_abi.Step * len(steps))(*steps),
                address_count=builder.slot_count,
            )
        )
        self._addresses = c_void_p * builder.slot_count
        self._scratch_bytes = max(builder.scratch_ends)

    def memory_bytes(self, addresses: Sequence[int], stream: Stream) -> int:
        """For scratch and workspace together. Only the addresses' alignment matters."""
        size = ctypes.c_size_t()
        table = self._addresses(None, *addresses)
        check(library.ht_sequence_workspace(self._sequence, table, stream.handle, byref(size)))
        return self._scratch_bytes + size.value

    def try_to_queue(self, addresses: Sequence[int], memory: int, size: int, stream: Stream) -> int:
        """`addresses` are those of the inputs and outputs. Returns the status."""
        workspace = _abi.Workspace(memory + self._scratch_bytes, size - self._scratch_bytes)
        table = self._addresses(memory, *addresses)
        status: int = library.ht_sequence_run(self._sequence, table, workspace, stream.handle)
        return status
