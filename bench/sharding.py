"""Times a sharded training step beside FSDP2's, and measures the memory of both. Run as a module,
this is one of the ranks, or with no arguments, it times the hooks."""

import copy
import ctypes
import gc
import json
import os
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from bench.processes import KEEP_FREED_MEMORY, output_of, with_package
from bench.tables import print_header, print_row, spread

RANKS, WARM_STEPS, TIMED_STEPS = 2, 2, 3
LAYERS = 5  # of Sana 1.6B's 20, which makes 440 million parameters
SIDES = (8, 16)  # of the latent: pictures of 256 and 512 pixels
FSDP2, OURS = "FSDP2", "ht.shard"


def status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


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


def time_hooks() -> None:
    """On an SDXL that is so narrow that only the host's work counts."""
    import diffusers

    import halotile.torch as ht
    from halotile.examples import example_inputs

    torch.set_num_threads(1)
    plain = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8, 8),
        norm_num_groups=2,
        attention_head_dim=1,
        cross_attention_dim=8,
        transformer_layers_per_block=(1, 2, 10),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    )
    models = [plain, ht.shard(copy.deepcopy(plain), ht.init(device="cpu"))]
    inputs, times = example_inputs(plain, 1, 4), [list[float]() for _ in models]
    for _ in range(20):
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model(**inputs)[0].sum().backward()
            model.zero_grad()
            own.append(1000 * (time.perf_counter() - start))
    print_header("Parameters", "Forward and backward, ms", "With the hooks, ms")
    print_row(len(list(plain.parameters())), *(spread(each[2:]) for each in times))


def compare(build: Path, scratch: Path, device: str) -> None:
    if device == "cuda" and torch.cuda.device_count() < RANKS:
        print("\ngpu-sharding: unmeasured, since FSDP2 needs a GPU for each of 2 ranks")
        return
    print_header("Tokens", "malloc", "2 ranks, fp32", "Step, s", "Speed-up", "Peak, MiB", "Planned")
    mallocs = {"default": dict[str, str](), "keeps memory": KEEP_FREED_MEMORY}
    for side in SIDES:
        for malloc, settings in list(mallocs.items())[: 2 if device == "cpu" else 1]:
            results: dict[str, Any] = {}
            for kind in (FSDP2, OURS):
                store = scratch / f"bench-{os.getpid()}-{time.monotonic_ns()}"
                found = results[kind] = measure(build, store, settings, device, kind, side)
                if abs(found["loss"] / results[FSDP2]["loss"] - 1) > 1e-3:
                    raise SystemExit(f"{kind} reaches another loss than FSDP2: {results}")
                ratio = statistics.median(results[FSDP2]["times"]) / statistics.median(
                    found["times"]
                )
                planned = found["planned"] >> 20 or ""
                print_row(
                    side**2,
                    malloc,
                    kind,
                    spread(found["times"]),
                    f"{ratio:.2f}x",
                    found["peak"] >> 20,
                    planned,
                )
    print(f"\n{found['parameters']:,} parameters")
    print(output_of([sys.executable, "-m", "bench.sharding"], with_package(build)), end="")


if __name__ == "__main__" and len(sys.argv) == 1:
    time_hooks()
elif __name__ == "__main__":
    be_rank(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4], int(sys.argv[5]))
