"""Streams, and the CUDA runtime that a GPU's stream needs."""

import ctypes
import os
import sys
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

from halotile import _abi
from halotile._abi import check, library

LEGACY_DEFAULT_STREAM = 1


@cache
def _load_cuda_runtime() -> None:
    """Prefers the copy that the process holds, and then the one that PyTorch would load."""
    for name in ("libcudart.so.13", "libcudart.so.12"):
        with suppress(OSError):
            ctypes.CDLL(name, os.RTLD_NOW | os.RTLD_NOLOAD)
            continue
        packaged = [path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/{name}")]
        # The simulator's stand-in must win, and it comes through this variable.
        if packaged and "GPUSIM_ARCH" not in os.environ:
            ctypes.CDLL(str(packaged[0]))


class Stream:
    """A queue of work on the CPU, or on GPU number `gpu`.

    `cuda_stream` is a cudaStream_t to queue on, 0 for the default one. Other keywords are fields
    of ht_stream_desc, such as `threads` and `tf32`.
    """

    def __init__(
        self, gpu: int | None = None, cuda_stream: int | None = None, **settings: int
    ) -> None:
        self.device = (_abi.CPU, 0) if gpu is None else (_abi.CUDA, gpu)
        known = [name for name, _ in _abi.STRUCTS["stream_desc"]._fields_]
        if unknown := settings.keys() - known:
            raise TypeError(f"a stream has no {min(unknown)}; it has {', '.join(known[2:])}")
        if gpu is not None:
            _load_cuda_runtime()
        if cuda_stream == 0:
            cuda_stream = LEGACY_DEFAULT_STREAM
        desc = _abi.new("stream_desc", device=self.device, cuda_stream=cuda_stream, **settings)
        self.handle = ctypes.c_void_p()
        check(library.ht_stream_create(ctypes.byref(desc), ctypes.byref(self.handle)))
        check(library.ht_stream_describe(self.handle, ctypes.byref(desc)))
        self.cuda_stream: int | None = desc.cuda_stream
        # At exit, the stream that this wraps may be gone already.
        weakref.finalize(self, library.ht_stream_destroy, self.handle).atexit = False

    def sync(self) -> None:
        """Waits for the work so far, and raises its failure if it had one."""
        check(library.ht_stream_sync(self.handle))
