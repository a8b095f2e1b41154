"""Decodes with a full-size VAE in bf16, on a GPU whose memory nobody fills: for gpusim --dry.

Takes the model's name, the latents' shape, and the limits on memory and on spilling in GiB."""

import ctypes
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import halotile
from halotile import _abi, _vae
from halotile._program import dense_strides


def blank(shape: Sequence[int], is_filter: bool = False) -> _abi.Tensor:
    address, device = ctypes.c_void_p(), _abi.Device(*stream.device)
    _abi.check(_abi.library.ht_allocate(device, 2 * math.prod(shape), ctypes.byref(address)))
    strides = dense_strides(tuple(shape))
    if is_filter:  # channels-last, as `halotile vae` has them
        filters, rows, columns, channels = dense_strides((shape[0], *shape[2:], shape[1]))
        strides = (filters, channels, rows, columns)
    return _abi.tensor_at(address.value or 0, stream.device, _abi.BFLOAT16, shape, strides)


name, (shape, memory, spill) = sys.argv[1], map(json.loads, sys.argv[2:])
model = _vae.Model(json.loads(Path(__file__).with_name("vaes.json").read_text())[name])
stream = halotile.Stream(0)
limits = {"memory_bytes": memory << 30, "spill": _vae.SPILL_TO_HOST, "spill_bytes": spill << 30}
plan = _vae.Plan(model, shape, stream, dtype=_abi.BFLOAT16, **limits)
weights = [blank(each.shape[: each.rank], each.rank == 4) for each in model.weights]
x, y = (ctypes.pointer(blank(each)) for each in (shape, plan.output_shape))
plan.forward(stream, None, weights=(_abi.Tensor * len(weights))(*weights), x=x, y=y).close()
fields = ("memory_bytes", "spill_bytes", "multiply_adds")
print(json.dumps({field: getattr(plan.info, field) for field in fields}))
