"""All that depends on the device: PyTorch's streams, its memory, and how long that must live."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from halotile._abi import CPU, CUDA, Unsupported, check
from halotile._program import Program, Sizes
from halotile._stream import Stream

DEVICE_TYPES = ("cpu", "cuda")


def _openmp_of_pytorch() -> int:
    """Its threads spin between ops, so a second team would fight them for the cores."""
    function: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # from PyTorch 2.9 on
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


@cache
def device_objection(device: torch.device) -> str | None:
    """For a card that is too old or not NVIDIA's, or a package that was built without nvcc."""
    try:
        if device.type == "cuda":
            Stream(device.index, 0)
    except Unsupported as error:
        return str(error).partition(" ")[2]
    return None


class Adapter(threading.local):
    def __init__(self) -> None:
        self._streams: dict[tuple[int, ...], Stream] = {}

    def place(self, device: torch.device) -> tuple[int, int]:
        if device.type not in DEVICE_TYPES:
            raise Unsupported(f"the tensors are on {device}, but halotile runs on cpu and cuda")
        return (CPU, 0) if device.type == "cpu" else (CUDA, device.index)

    def empty(
        self, shape: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def cpu_stream(self) -> Stream:
        key = (torch.get_num_threads(),)
        if key not in self._streams:
            self._streams[key] = Stream(
                threads=key[0], immediate=1, run_in_parallel=_openmp_of_pytorch()
            )
        return self._streams[key]

    def gpu_stream(self, index: int) -> Stream:
        """Asked at every call: backward runs on another thread, and a graph on another stream."""
        key = (index, torch._C._cuda_getCurrentRawStream(index), _allows_tf32())
        if key not in self._streams:
            self._streams[key] = Stream(*key[:2], tf32=key[2])
        return self._streams[key]

    def run(
        self,
        program: Program,
        tensors: Sequence[torch.Tensor | None],
        size: int | None,
        device: torch.device,
    ) -> int:
        """`size` is the memory that the program needed last time. Returns what it needed now."""
        on_cpu = device.type == "cpu"
        stream = self.cpu_stream() if on_cpu else self.gpu_stream(device.index)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        for is_last_try in (size is None, True):
            if is_last_try or size is None:  # another alignment or thread count may need more
                size = program.memory_bytes(addresses, stream)
            # A GPU's allocator hands this out again only in the stream's order, so it may be
            # dropped.
            memory = self.empty((size,), (1,), torch.uint8, device)
            status = program.try_to_queue(addresses, memory.data_ptr(), size, stream)
            if status == 0:
                break
        check(status)
        if on_cpu:
            stream.sync()
        return size or 0


current = Adapter()
