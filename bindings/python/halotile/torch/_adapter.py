"""All that depends on the device: PyTorch's streams, its memory, and how long that must live."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from halotile._abi import CPU, CUDA, CUDA_HOST, Device, Unsupported, check, library
from halotile._program import Program, Sizes
from halotile._stream import Event, Stream

DEVICE_TYPES = ("cpu", "cuda")

# Queues a call, given its tensors' addresses.
Work = Callable[[Sequence[int], Stream], None]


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


@cache
def _side_stream(kind: int, index: int) -> Stream:
    return Stream(threads=1) if kind == CPU else Stream(index)


def forget_streams() -> None:
    """One that served a failed job would go on returning its error."""
    _side_stream.cache_clear()
    Adapter.era += 1


class Adapter(threading.local):
    era = 0

    def __init__(self) -> None:
        self._streams: dict[tuple[int, ...], Stream] = {}

    def after_fork(self) -> None:
        """A data loader's worker needs streams of its own."""
        self._streams.clear()
        _side_stream.cache_clear()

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
        key = (index, torch._C._cuda_getCurrentRawStream(index), _allows_tf32(), self.era)
        if key not in self._streams:
            self._streams[key] = Stream(*key[:2], tf32=key[2])
        return self._streams[key]

    def stream(self, device: torch.device) -> Stream:
        kind, index = self.place(device)
        return self.cpu_stream() if kind == CPU else self.gpu_stream(index)

    def stream_identity(self, device: torch.device) -> int | None:
        """The same on every thread."""
        return self.stream(device).cuda_stream

    def host_place(self, device: torch.device) -> tuple[int, int]:
        return (CPU, 0) if device.type == "cpu" else (CUDA_HOST, device.index)

    def host_bytes(self, size: int, device: torch.device) -> torch.Tensor:
        """Memory on the host that the device can reach. PyTorch's own pinned blocks are rounded up
        to a power of two, and are reused without regard to our kernels."""
        place, address = Device(*self.host_place(device)), ctypes.c_void_p()
        check(library.ht_allocate(place, max(size, 1), ctypes.byref(address)))
        lease = (ctypes.c_byte * max(size, 1)).from_address(address.value or 0)
        weakref.finalize(lease, library.ht_free, place, address).atexit = False
        return torch.frombuffer(lease, dtype=torch.uint8)[:size]

    def scratch(self, size: int, stream: Stream) -> torch.Tensor:
        """For work that is queued on the current stream before this is dropped."""
        return self.block(size, *stream.device)

    def block(self, size: int, kind: int, index: int) -> torch.Tensor:
        """Bytes on one of the C ABI's devices."""
        device = torch.device("cpu") if kind == CPU else torch.device("cuda", index)
        if kind == CUDA_HOST:
            return self.host_bytes(size, device)
        return self.empty((size,), (1,), torch.uint8, device)

    def submit(
        self, work: Work, tensors: Sequence[torch.Tensor], device: torch.device, beside: bool
    ) -> Event | None:
        """On the current stream; or `beside` it, after its work so far. The tensors must then live
        until that stream follows the event."""
        stream, addresses = self.stream(device), [tensor.data_ptr() for tensor in tensors]
        if not beside:
            work(addresses, stream)
            return None
        side = self.side_stream(device)
        work(addresses, side)
        return Event(side)

    def side_stream(self, device: torch.device) -> Stream:
        """Its later work follows the current stream's so far."""
        stream = self.stream(device)
        side = _side_stream(*stream.device)
        Event(stream).precede(side)
        return side

    def choose_device(
        self, wanted: torch.device | str | None, local_rank: int, makes_current: bool
    ) -> torch.device:
        """A rank's own: a GPU if there is one."""
        wanted = wanted or os.environ.get("HALOTILE_DEVICE")
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.place(device)
        if device.type == "cpu":
            return torch.device("cpu")
        if device.index is None:
            chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
            device = torch.device("cuda", chosen or local_rank % max(torch.cuda.device_count(), 1))
        if makes_current:
            torch.cuda.set_device(device)
        return device

    def finished_future(self, event: Event | None, result: object, device: torch.device) -> Any:
        """For a GPU's work: the event's, or else the current stream's. Whoever uses the future
        waits for the stream that completed it, which must not be the one that computes."""
        event = event or Event(self.stream(device))
        future = torch.futures.Future(devices=[device])
        with torch.cuda.stream(torch.cuda.Stream(device)):
            event.precede(self.stream(device))
            future.set_result(result)
        return future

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
os.register_at_fork(after_in_child=current.after_fork)
