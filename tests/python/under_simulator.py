"""Runs device arrays, or whole patched models, on the simulated GPU. Prints each name that
passes."""

import sys

import apart  # noqa: F401
import numpy as np
import torch
from devices import DeviceArray, Simulated
from zoo import SIDES, build, inputs_of

import halotile
import halotile.torch as ht
from halotile.check import TOLERANCE, Results
from halotile.torch import _adapter


def check_arrays():
    x, w = (
        np.random.default_rng(0).standard_normal(shape, np.float32)
        for shape in ((2, 5, 5, 3), (4, 3, 3, 3))
    )
    y = np.zeros((2, 3, 3, 4), np.float32)
    on_gpu = {"x": DeviceArray(x), "w": DeviceArray(w), "y": DeviceArray(y)}
    halotile.run("conv2d_forward", x=x, w=w, y=y)
    halotile.run("conv2d_forward", **on_gpu)
    np.testing.assert_allclose(on_gpu["y"].read(), y, atol=1e-5)
    assert on_gpu["x"].asked_for_stream == 1  # DLPack's name for the default stream
    own = halotile.Stream(0)
    halotile.run("add", own, a=on_gpu["y"], b=on_gpu["y"], y=on_gpu["y"])
    np.testing.assert_allclose(on_gpu["y"].read(), 2 * y, atol=1e-5)
    assert on_gpu["y"].asked_for_stream == own.cuda_stream > 2


def check_model(name):
    model = build(name)
    inputs = inputs_of(
        name, model, batch=1, side=16 if name in SIDES else 8 if "unet" in name else 4
    )
    reference, theirs = Results.of(model, inputs), Results.of(model, inputs, torch.bfloat16)
    ht.patch(model)
    assert max(Results.of(model, inputs).errors(reference)) < TOLERANCE
    ours = Results.of(model, inputs, torch.bfloat16)
    for our, their in zip(ours.errors(reference), theirs.errors(reference), strict=True):
        assert our < 2 * their


torch._C._cuda_getCurrentRawStream = lambda index: 0
_adapter.current = Simulated()
for each in sys.argv[1:]:
    check_arrays() if each == "arrays" else check_model(each)
    print(each)
