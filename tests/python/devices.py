"""Stand-ins for a GPU's streams and memory, behind the one adapter."""

import ctypes
import weakref
from contextlib import contextmanager

import torch

import halotile
from halotile import _abi
from halotile.torch._adapter import Adapter


def hostile(base=Adapter):
    class Hostile(base):
        """Work is held back until it is waited for. Memory is NaN when it is handed out, and again
        once it is dropped."""

        def __init__(self, seed):
            super().__init__()
            self.stream = halotile.Stream(threads=2, shuffle_seed=seed)
            self.blocks = []  # never really freed, so that late work harms only the results

        def cpu_stream(self):
            return self.stream

        def empty(self, shape, strides, dtype, device):
            block = super().empty(shape, strides, dtype, device).untyped_storage().fill_(0xFF)
            self.blocks.append(block)
            if block.nbytes() == 0:
                return torch.empty_strided(shape, strides, dtype=dtype)
            lease = (ctypes.c_byte * block.nbytes()).from_address(block.data_ptr())
            weakref.finalize(lease, block.fill_, 0xFF)
            storage = torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()
            return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)

    return Hostile


class DeviceArray:
    """A NumPy array's copy on a GPU, which offers itself through DLPack."""

    def __init__(self, values):
        self.values, self.device, self.data = (
            values.copy(),
            _abi.Device(_abi.CUDA, 0),
            ctypes.c_void_p(),
        )
        _abi.check(_abi.library.ht_allocate(self.device, values.nbytes, ctypes.byref(self.data)))
        transfer(self.data.value, self.values.ctypes.data, values.nbytes, to_gpu=True)
        shape = (ctypes.c_int64 * values.ndim)(*values.shape)
        self.tensor = _abi.Tensor(self.data, self.device, values.ndim, _abi.FLOAT32, shape)

    def read(self):
        transfer(self.data.value, self.values.ctypes.data, self.values.nbytes, to_gpu=False)
        return self.values

    def __dlpack_device__(self):
        return _abi.CUDA, 0

    def __dlpack__(self, stream):
        self.asked_for_stream = stream
        make = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        return make(("PyCapsule_New", ctypes.pythonapi))(
            ctypes.addressof(self.tensor), b"dltensor", None
        )


def transfer(on_gpu, on_host, size, to_gpu):
    shape = (ctypes.c_int64 * 1)(size)
    there, here = (
        _abi.Tensor(data, (kind, 0), 1, 0x10801, shape)
        for data, kind in ((on_gpu, _abi.CUDA), (on_host, _abi.CPU))
    )
    stream = halotile.Stream(0, cuda_stream=0)
    pair = (here, there) if to_gpu else (there, here)
    _abi.check(_abi.library.ht_copy(*map(ctypes.byref, pair), stream.handle))
    stream.sync()


class Mirror:
    """Stands for a tensor whose memory is on the simulated GPU."""

    def __init__(self, size, start=0):
        self.base, self.start = ctypes.c_void_p(), start
        _abi.check(
            _abi.library.ht_allocate(_abi.Device(_abi.CUDA, 0), size, ctypes.byref(self.base))
        )
        weakref.finalize(self, _abi.library.ht_free, _abi.Device(_abi.CUDA, 0), self.base)

    def data_ptr(self):
        return self.base.value + self.start


class Simulated(Adapter):
    """Takes the adapter's GPU path, with each CPU tensor copied to the simulator for the call."""

    def place(self, device):
        return _abi.CUDA, 0

    def empty(self, shape, strides, dtype, device):
        return (
            Mirror(shape[0])
            if device.type == "cuda"
            else super().empty(shape, strides, dtype, device)
        )

    def choose_device(self, wanted, local_rank, makes_current):
        return torch.device("cuda", 0)

    def submit(self, work, tensors, device, beside):
        with self.mirrored(tensors) as mirrors:
            event = super().submit(
                work, [each or torch.empty(0) for each in mirrors], device, beside
            )
            if event:
                event.sync()
        return event

    def run(self, program, tensors, size, device):
        with self.mirrored(tensors) as mirrors:
            return super().run(program, mirrors, size, torch.device("cuda", 0))

    @contextmanager
    def mirrored(self, tensors):
        blocks = [each if each is None else each.untyped_storage() for each in tensors]
        mirrors = [
            block and Mirror(block.nbytes(), each.data_ptr() - block.data_ptr())
            for block, each in zip(blocks, tensors, strict=True)
        ]
        pairs = [
            (mirror.base, block.data_ptr(), block.nbytes())
            for mirror, block in zip(mirrors, blocks, strict=True)
            if block
        ]
        for pair in pairs:
            transfer(*pair, to_gpu=True)
        yield [each or None for each in mirrors]
        for pair in pairs:
            transfer(*pair, to_gpu=False)
