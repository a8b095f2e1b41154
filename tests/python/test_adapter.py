"""Streams and memory: what only a GPU would otherwise show."""

import inspect
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from devices import hostile
from simulator import GPUSIM, needs_programs
from zoo import DEVICE, build, inputs_of

import halotile
import halotile.torch as ht
from halotile.check import Results
from halotile.torch import _adapter

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it stands in for a GPU")
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="it needs PyTorch's CUDA build and a GPU")


def errors_with(adapter, monkeypatch, name):
    model = build(name)
    ht.patch(model)
    inputs = inputs_of(name, model, batch=1)
    usual = Results.of(model, inputs)
    monkeypatch.setattr(_adapter, "current", adapter)
    found = Results.of(model, inputs)
    adapter.stream.sync()
    return found.errors(usual)


@on_cpu
@pytest.mark.parametrize(
    ("seed", "name"), [*enumerate(["sd2_unet", "sana", "flux", "wan_vae"], start=1)]
)
def test_late_streams_and_poisoned_memory_change_no_bit(seed, name, monkeypatch):
    assert errors_with(hostile()(seed), monkeypatch, name) == (0, 0)


@on_cpu
def test_deleting_any_wait_is_caught(monkeypatch):
    source = inspect.getsource(_adapter)
    waits = list(re.finditer(r"\w+\.(sync|wait)\w*\(.*\)", source))
    assert waits
    for wait in waits:
        changed = {}
        exec(source[: wait.start()] + "pass" + source[wait.end() :], changed)
        with monkeypatch.context() as patches:
            assert errors_with(hostile(changed["Adapter"])(1), patches, "sd2_unet") != (0, 0)


def test_only_the_adapter_knows_of_cuda():
    package = Path(halotile.__file__).parent
    knowing = [
        each.name for each in (package / "torch").rglob("*.py") if "cuda" in each.read_text()
    ]
    assert knowing == ["_adapter.py"]


@on_cpu
def test_any_thread_count_and_several_callers_give_the_same_bits():
    x, weight = torch.randn(2, 32, 20, 20), torch.randn(32, 32, 3, 3)
    wanted, usual = ht.conv2d(x, weight), torch.get_num_threads()
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            assert torch.equal(ht.conv2d(x, weight), wanted)
    finally:
        torch.set_num_threads(usual)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: torch.equal(ht.conv2d(x, weight), wanted), range(60)))


@on_cpu
@needs_programs
@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ["arrays", "sana", "flux"],
        pytest.param(["sd2_unet", "wan", "dc_ae", "kl_vae", "wan_vae"], marks=pytest.mark.full),
    ],
)
def test_the_path_to_cuda_under_the_simulator(names):
    script = Path(__file__).with_name("under_simulator.py")
    settings = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [GPUSIM, "--arch=sm_86", "--seed=3", sys.executable, script, *names],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout.split()) == (0, names), done.stderr


@on_gpu
def test_runs_on_the_current_stream_and_in_a_graph():
    model = build("sd2_unet")
    ht.patch(model)
    inputs = inputs_of("sd2_unet", model)
    usual, side = Results.of(model, inputs), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        late = inputs | {"sample": inputs["sample"].clone()}
        assert Results.of(model, late).errors(usual) == (0, 0)
    graph, sample = torch.cuda.CUDAGraph(), torch.zeros_like(inputs["sample"])
    with torch.no_grad(), torch.cuda.graph(graph):
        output = model(**inputs | {"sample": sample})[0]
    sample.copy_(inputs["sample"])
    graph.replay()
    assert torch.equal(output.flatten().cpu(), usual.output)
