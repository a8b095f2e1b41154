"""One rank of a dry run on simulated GPUs: two microbatches of the engine's calls, for the models
in a JSON file. The first is trained. It lends memory as the PyTorch side does."""

import ctypes
import json
import os
import sys
from pathlib import Path

import halotile
from halotile import _abi
from halotile._abi import check, library
from halotile._membership import Job

plan, rank = json.loads(Path(sys.argv[1]).read_text()), int(os.environ["RANK"])
gpu, lent = _abi.Device(_abi.CUDA, rank), {}
job = Job(rank=rank, size=4, name=os.environ["HALOTILE_TOKEN"], device=gpu)
stream = halotile.Stream(rank)


@_abi.Lend
def lend(model, unit, array, size):
    lent[model, unit, array] = address = ctypes.c_void_p()
    check(library.ht_allocate(gpu, size, ctypes.byref(address)))
    return address.value


@_abi.TakeBack
def take_back(model, unit, array):
    stream.sync()
    check(library.ht_free(gpu, lent.pop((model, unit, array))))


def create(number, rows, **fields):
    handle, lender = ctypes.c_void_p(), ctypes.pointer(_abi.Lender(number, lend, take_back))
    parameters = (_abi.ParameterDesc * len(rows))(*map(tuple, rows))
    desc = _abi.new(
        "shards_desc", parameter_count=len(rows), parameters=parameters, lender=lender, **fields
    )
    check(
        library.ht_shards_create(
            job.handle(job.everyone), ctypes.byref(desc), stream.handle, ctypes.byref(handle)
        )
    )
    return handle, list(range(rows[-1][2] + 1))


def run(shards, units, is_backward=False):
    def call(name, *arguments):
        check(getattr(library, f"ht_shards_{name}")(shards, *arguments, stream.handle))

    for unit, following in zip(units, [*units[1:], None], strict=True):
        call("acquire", unit)
        if following is not None:
            call("prefetch", following)
        if is_backward:
            call("begin_gradients", unit)
            call("reduce_gradients", unit, 4)
        call("release", unit)


trained = create(1, plan["models"][0], states=plan["states"], strategy=plan["strategy"])
frozen = [create(2 + number, rows) for number, rows in enumerate(plan["models"][1:])]
for _ in range(2):
    for each in (*frozen, trained):
        run(*each)
    run(trained[0], trained[1][::-1], is_backward=True)
stream.sync()
for shards, _ in (*frozen, trained):
    library.ht_shards_destroy(shards)
