"""Streams, and the CUDA runtime that a GPU's stream needs."""

import ctypes
import os
import sys
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from halotile import _abi
from halotile._abi import check, library

LEGACY_DEFAULT_STREAM = 1
MAX_TUNING_BYTES = 1 << 20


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


def _print_line(report: Any, _: int) -> None:
    sys.stderr.write(f"{report.contents.line.decode()}\n")  # in one piece, as ranks share it


_PRINTER = _abi.Watcher(_print_line)


class Stream:
    """A queue of work on the CPU, or on GPU number `gpu`.

    `cuda_stream` is a cudaStream_t to queue on, 0 for the default one. Other keywords are fields
    of ht_stream_desc, such as `threads` and `tf32`. A new stream follows $HALOTILE_LOG, and on a
    GPU, $HALOTILE_TUNING.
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
        if log := os.environ.get("HALOTILE_LOG"):
            if log != "kernels":
                raise _abi.InvalidArgument(
                    f"HALOTILE_LOG is {log!r}, but must be kernels, or unset"
                )
            check(library.ht_stream_watch(self.handle, _PRINTER, None))
        if gpu is not None and (tuning := os.environ.get("HALOTILE_TUNING")):
            self.load_tuning(tuning)

    def load_tuning(self, path: str | os.PathLike[str]) -> None:
        """Takes the choices of a file that `halotile tune` wrote."""
        with Path(path).expanduser().open("rb") as file:
            text = file.read(MAX_TUNING_BYTES + 1)
        try:
            check(library.ht_stream_load_tuning(self.handle, text, len(text)))
        except _abi.InvalidArgument as error:
            raise _abi.InvalidArgument(f"cannot use {path}: {error}") from None

    def tuning(self) -> str:
        """The kernels that a GPU's stream has been told to take, as the text of a tuning file."""
        text, size = ctypes.create_string_buffer(MAX_TUNING_BYTES), ctypes.c_size_t()
        room = ctypes.c_size_t(MAX_TUNING_BYTES)
        check(library.ht_stream_save_tuning(self.handle, text, room, ctypes.byref(size)))
        return text.raw[: size.value].decode()

    def sync(self) -> None:
        """Waits for the work so far, and raises its failure if it had one."""
        check(library.ht_stream_sync(self.handle))


class Event:
    """The work that was queued on a stream when this was made."""

    def __init__(self, stream: Stream) -> None:
        self._handle = ctypes.c_void_p()
        check(library.ht_event_create(ctypes.byref(self._handle)))
        weakref.finalize(self, library.ht_event_destroy, self._handle).atexit = False
        check(library.ht_event_record(self._handle, stream.handle))

    def is_done(self) -> bool:
        done = ctypes.c_int32()
        check(library.ht_event_query(self._handle, ctypes.byref(done)))
        return bool(done.value)

    def precede(self, stream: Stream) -> None:
        """Makes the stream's later work wait. An immediate stream waits now."""
        check(library.ht_stream_wait(stream.handle, self._handle))

    def sync(self) -> None:
        check(library.ht_event_sync(self._handle))
