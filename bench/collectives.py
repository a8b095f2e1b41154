"""Times collectives on 2 ranks through torch.distributed, with our backend and with Gloo. Run as a
module, this is one of the ranks."""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bench.processes import output_of, with_package
from bench.tables import print_header, print_row

RANKS, ROUNDS, ROUND_SECONDS = 2, 7, 0.1
SIZES = [4096 * 4**step for step in range(9)]  # bytes of the whole tensor
# What nccl-tests multiplies size / time by, to get bus bandwidth.
BUS_FACTORS = {
    "all_reduce": 2 * (RANKS - 1) / RANKS,
    "all_gather": (RANKS - 1) / RANKS,
    "reduce_scatter": (RANKS - 1) / RANKS,
}


def checked_call(op: str, size: int, group: Any) -> Callable[[], object]:
    ramp, rank = (torch.arange(size // 4, dtype=torch.int32) % 251).float(), dist.get_rank()
    whole, part = ramp * (rank + 1), ramp.chunk(RANKS)[rank].clone()
    total = ramp * sum(range(1, RANKS + 1))
    calls: dict[str, tuple[Callable[[], object], torch.Tensor, torch.Tensor]] = {
        "all_reduce": (lambda: dist.all_reduce(whole, group=group), whole, total),
        "all_gather": (lambda: dist.all_gather_into_tensor(whole, part, group), whole, ramp),
        "reduce_scatter": (
            lambda: dist.reduce_scatter_tensor(part, whole, group=group),
            part,
            total.chunk(RANKS)[rank],
        ),
    }
    call, found, wanted = calls[op]
    call()
    if not torch.equal(found, wanted):
        raise SystemExit(f"{op} of {size} bytes gives a wrong result")
    whole.zero_()  # so that repeated sums stay finite
    return call


def seconds_each(call: Callable[[], object], repeats: int) -> float:
    """On the slower rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    took = torch.tensor((time.perf_counter() - start) / repeats)
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return float(took)


def be_rank(rank: int, store: str) -> None:
    importlib.import_module("halotile.torch")
    torch.set_num_threads(1)
    dist.init_process_group("halotile", f"file://{store}", rank=rank, world_size=RANKS)
    groups = [None, dist.new_group(backend="gloo")]
    for op in BUS_FACTORS:
        for size in SIZES:
            calls = [checked_call(op, size, group) for group in groups]
            repeats = [max(1, int(ROUND_SECONDS / seconds_each(call, 3))) for call in calls]
            rounds = [list(map(seconds_each, calls, repeats)) for _ in range(ROUNDS)]
            print(json.dumps([op, size, *zip(*rounds, strict=True)]))
    dist.destroy_process_group()


def compare(build: Path, scratch: Path) -> None:
    def run(rank: int) -> str:
        command = [sys.executable, "-m", "bench.collectives", str(rank), str(scratch / "store")]
        return output_of(command, with_package(build) | {"GLOO_SOCKET_IFNAME": "lo"})

    with ThreadPoolExecutor(RANKS) as pool:
        said = next(iter(list(pool.map(run, range(RANKS)))))
    rows: dict[int, list[str]] = {}
    for op, size, *sides in map(json.loads, said.splitlines()):
        ours, theirs = map(statistics.median, sides)
        bandwidth = size * BUS_FACTORS[op] / ours / 1e9
        rows.setdefault(size, []).extend(
            (f"{1e6 * ours:,.0f}", f"{bandwidth:.3g}", f"{theirs / ours:.1f}x")
        )
    names = [op.replace("_", "-").capitalize() for op in BUS_FACTORS]
    print_header("Size", *(cell for op in names for cell in (f"{op}, µs", "Bus GB/s", "Over Gloo")))
    for size, cells in rows.items():
        print_row(f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB", *cells)


if __name__ == "__main__":
    be_rank(int(sys.argv[1]), sys.argv[2])
