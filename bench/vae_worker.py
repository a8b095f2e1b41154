"""Runs a full-size VAE with random weights, as bench/vae.py asks, and prints what it measured."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import diffusers
import torch

import halotile.torch as ht
from bench.processes import status_bytes

CONFIGS = json.loads(Path(__file__).with_name("vaes.json").read_text())


def memory_mark(device: torch.device, field: str) -> int:
    if device.type == "cuda":
        torch.cuda.synchronize()
        return int(
            torch.cuda.max_memory_allocated() if field == "VmHWM" else torch.cuda.memory_allocated()
        )
    return status_bytes(field)


def forget_the_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def measure(
    name: str,
    shape: list[int],
    device: str = "cpu",
    tile: dict[str, Any] | None = None,
    channels_last: bool = False,
    backward: bool = False,
    compiles: bool = False,
    runs: int = 1,
) -> dict[str, Any]:
    """Without `tile` it is diffusers' own."""
    torch.manual_seed(0)
    group, dtype = ht.init(device=device), torch.float32 if device == "cpu" else torch.bfloat16
    vae = getattr(diffusers, CONFIGS[name]["_class_name"]).from_config(CONFIGS[name])
    torch.nn.Module.to(vae, group.device, dtype)
    x = torch.randn(shape).to(group.device, dtype).requires_grad_(backward)
    if channels_last:
        for weight in vae.parameters():
            weight.data = (
                weight.data.movedim(min(1, weight.dim() - 1), -1)
                .contiguous()
                .movedim(-1, min(1, weight.dim() - 1))
            )
    encodes, figures = shape[1] == 3, {}
    if tile is not None:
        ht.tile(vae, **tile)

    if compiles:
        (vae.encoder if encodes else vae.decoder).compile(dynamic=False)

    def run(given: torch.Tensor) -> None:
        with torch.set_grad_enabled(backward):
            y = vae._encode(given) if encodes else vae.decode(given).sample
        if backward:
            y.backward(torch.ones_like(y))
            vae.zero_grad()

    # Loads the code that a first call would count as its memory.
    run(
        x
        if device == "cuda" or compiles
        else x[..., : 32 if encodes else 2, : 32 if encodes else 2]
    )
    forget_the_peak(group.device)
    before, seconds = memory_mark(group.device, "VmRSS"), []
    for _ in range(runs):
        start = time.perf_counter()
        run(x)
        peak = memory_mark(group.device, "VmHWM") - before
        seconds.append(time.perf_counter() - start)
    if tile is not None:
        figures = vars(ht.schedule(vae, shape, encode=encodes, backward=backward))
    return figures | {"seconds": seconds, "peak": peak}


def share(name: str, shape: list[int], runs: int) -> dict[str, list[float]]:
    """Each rank has a core. The three ways take turns, since a shared machine's speed drifts."""
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    group, z = ht.init(device="cpu"), torch.randn(shape)
    vae = getattr(diffusers, CONFIGS[name]["_class_name"]).from_config(CONFIGS[name])
    seconds: dict[str, list[float]] = {"alone": [], "apart": [], "shared": []}
    for way in [*seconds] * runs:
        ht.tile(vae, group=group if way == "shared" else None)
        group.barrier()
        start = time.perf_counter()
        if way != "alone" or group.rank == 0:
            vae.decode(z)
        group.barrier()
        seconds[way].append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    print(json.dumps(share(**job) if int(os.environ["WORLD_SIZE"]) > 1 else measure(**job)))
