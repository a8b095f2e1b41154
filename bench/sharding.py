"""Times a sharded training step beside FSDP2's, and measures the memory of both. Run as a module,
this is one of the ranks."""

import ctypes
import gc
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from bench.processes import KEEP_FREED_MEMORY, output_of, status_bytes, with_package
from bench.tables import print_header, print_row, spread

RANKS, WARM_STEPS, TIMED_STEPS = 2, 2, 3
LAYERS = 5  # of Sana 1.6B's 20
SIDES = (8, 16)  # of the latent: pictures of 256 and 512 pixels
FSDP2, OURS = "FSDP2", "ht.shard"


def be_rank(rank: int, store: str, device: str, kind: str, side: int) -> None:
    import diffusers
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import halotile.torch as ht
    from halotile.examples import example_inputs

    torch.set_num_threads(1)
    torch.manual_seed(0)
    on_gpu, sana, planned = device == "cuda", diffusers.SanaTransformer2DModel, 0
    if on_gpu:
        torch.cuda.set_device(rank)
    if kind != FSDP2:
        with torch.device("meta"):
            blank = sana(num_layers=LAYERS)
        rows = ht.plan(blank, example_inputs(blank, 1, side), RANKS, "1TB", reserve=0).rows
        planned = next(each.total for each in rows if each.strategy == "all")
    before = status_bytes("VmRSS")
    model = sana(num_layers=LAYERS).to(device)
    inputs, parameters = example_inputs(model, 1, side, seed=rank), model.num_parameters()
    if kind == FSDP2:
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=RANKS)
        mesh = init_device_mesh(device, (RANKS,))
        for each in (*model.transformer_blocks, model):
            fully_shard(each, mesh=mesh)
    else:
        ht.shard(model, ht.init(device=device, rank=rank, size=RANKS, name=Path(store).name))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(WARM_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        loss = model(**inputs)[0].square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        last_loss = loss.item()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if on_gpu else status_bytes("VmHWM") - before
    result = {"times": times[WARM_STEPS:], "peak": peak, "planned": planned, "loss": last_loss}
    print(json.dumps(result | {"parameters": parameters}))
    if kind == FSDP2:
        dist.destroy_process_group()


def measure(build: Path, store: Path, settings: dict[str, str], *arguments: object) -> Any:
    def run(rank: int) -> Any:
        unset = [
            word for name in KEEP_FREED_MEMORY if name not in settings for word in ("-u", name)
        ]
        command = [sys.executable, "-m", "bench.sharding", *map(str, (rank, store, *arguments))]
        variables = with_package(build) | settings | {"GLOO_SOCKET_IFNAME": "lo"}
        return json.loads(output_of(["env", *unset, *command], variables).splitlines()[-1])

    with ThreadPoolExecutor(RANKS) as pool:
        results = list(pool.map(run, range(RANKS)))
    return results[0] | {"peak": max(each["peak"] for each in results)}


def compare(build: Path, scratch: Path, device: str) -> None:
    if device == "cuda" and torch.cuda.device_count() < RANKS:
        print("\ngpu-sharding: unmeasured, since FSDP2 needs a GPU for each of 2 ranks")
        return
    print_header(
        "Tokens",
        "`malloc`",
        "FSDP2, s",
        "`ht.shard`, s",
        "Speed-up",
        "FSDP2, MiB",
        "`ht.shard`, MiB",
        "`ht.plan`, MiB",
    )
    mallocs = {"Default": dict[str, str](), "Keeps memory": KEEP_FREED_MEMORY}
    for side in SIDES:
        for malloc, settings in list(mallocs.items())[: 2 if device == "cpu" else 1]:
            theirs, ours = (
                measure(
                    build, scratch / f"store-{time.monotonic_ns()}", settings, device, kind, side
                )
                for kind in (FSDP2, OURS)
            )
            if abs(ours["loss"] / theirs["loss"] - 1) > 1e-3:
                raise SystemExit(f"ht.shard reaches another loss than FSDP2: {ours}, {theirs}")
            ratio = statistics.median(theirs["times"]) / statistics.median(ours["times"])
            sizes = (each >> 20 for each in (theirs["peak"], ours["peak"], ours["planned"]))
            print_row(
                side**2,
                malloc,
                spread(theirs["times"]),
                spread(ours["times"]),
                f"{ratio:.2f}x",
                *sizes,
            )
    print(f"\nThe model has {ours['parameters']:,} parameters.")


if __name__ == "__main__":
    be_rank(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4], int(sys.argv[5]))
