"""Runs device arrays, a group's calls, or whole patched or tiled models on the simulated GPU.
Prints each name that passes."""

import sys
from contextlib import suppress

import apart  # noqa: F401
import group_cases
import numpy as np
import pytest
import torch
from devices import DeviceArray, Simulated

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
    on_gpu = {"x": DeviceArray(x), "weight": DeviceArray(w), "y": DeviceArray(y)}
    halotile.run("conv2d_forward", x=x, weight=w, y=y)
    halotile.run("conv2d_forward", **on_gpu)
    np.testing.assert_allclose(on_gpu["y"].read(), y, atol=1e-5)
    assert on_gpu["x"].asked_for_stream == 1  # DLPack's name for the default stream
    own = halotile.Stream(0)
    halotile.run("add", own, a=on_gpu["y"], b=on_gpu["y"], y=on_gpu["y"])
    np.testing.assert_allclose(on_gpu["y"].read(), 2 * y, atol=1e-5)
    assert on_gpu["y"].asked_for_stream == own.cuda_stream > 2


def check_group():
    group = ht.init()
    torch.manual_seed(0)
    assert "nccl" in repr(group)
    for case in group_cases.ALL:
        case(group)
    ones = torch.ones(5)
    with suppress(halotile.RankMismatch):  # if it is known before the call is queued
        group.all_reduce(ones, "max" if group.rank else "sum")
        assert ones.isnan().all()
    with pytest.raises(halotile.RankMismatch, match=r"all_reduce \(max\) of 5 fp32 on a GPU"):
        group.barrier()


def check_model(name):
    from zoo import SIDES, build, inputs_of  # which takes seconds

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


def check_tiled(name):
    """NAME:SIDE:MODEL, where the model is shallow or the usual tiny one."""
    import vaes

    family, side, depth = name.split(":")
    group = ht.init()
    for encode in (False, True):
        vae = vaes.shallow(family) if depth == "shallow" else vaes.build(family)
        x = vaes.input_for(vae, encode, int(side), int(side))
        wanted = vaes.outcome(vae, x, encode)
        memory = vaes.least_memory(vae, x, encode, True, group=group, band_rows=2)
        banded = vaes.outcome(ht.tile(vae, memory, group, band_rows=2), x, encode)
        assert ht.schedule(vae, x.shape, encode=encode, backward=True).spilled > 0
        assert max(banded.errors(wanted)) < vaes.TOLERANCE
        with torch.no_grad():
            assert torch.equal(vaes.apply(ht.tile(vae), x, encode), banded.y)


torch._C._cuda_getCurrentRawStream = lambda index: 0
_adapter.current = Simulated()
for each in sys.argv[1:]:
    checks = {"arrays": check_arrays, "group": check_group}
    checks[each]() if each in checks else (check_tiled if ":" in each else check_model)(each)
    print(each)
