"""The full-size VAEs beside diffusers' untiled ones, under limits, and over ranks."""

import json
import os
import re
import secrets
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench.processes import KEEP_FREED_MEMORY, usual_variables, with_package
from bench.tables import print_header, print_row, ratio, spread

Figures = dict[str, Any]

MIB = 2**20
ON_CPU = {
    "KL decode, 256 x 256": ("kl_vae", [1, 4, 32, 32]),
    "KL decode, 512 x 512": ("kl_vae", [1, 4, 64, 64]),
    "KL encode, 512 x 512": ("kl_vae", [1, 3, 512, 512]),
    "DC decode, 512 x 512": ("dc_ae", [1, 32, 16, 16]),
    "Wan decode, 9 x 192 x 192": ("wan_vae", [1, 16, 3, 24, 24]),
}
ON_GPU = {
    "KL decode, 1024 x 1024": ("kl_vae", [1, 4, 128, 128]),
    "KL decode, 2048 x 2048": ("kl_vae", [1, 4, 256, 256]),
    "Wan decode, 17 x 480 x 832": ("wan_vae", [1, 16, 5, 60, 104]),
}
# The side in pixels, whether with backward, and the limits.
LIMITED: dict[str, tuple[int, bool, list[Figures]]] = {
    "512 x 512": (512, False, [{"memory": "256MiB", "spill": False}]),
    "1024 x 1024": (1024, False, [{"memory": "1GiB", "spill": False}]),
    "2048 x 2048": (2048, False, [{"memory": "1GiB"}]),
    "512 x 512 with backward": (
        512,
        True,
        [{"memory": "1GiB"}, {"memory": "1GiB", "spill": False}],
    ),
}


def run(build: Path, ranks: int = 1, **job: Any) -> Figures:
    """Rank 0's figures. Only diffusers keeps its freed memory, which makes it faster."""
    common = usual_variables()
    common |= with_package(build) | ({} if "tile" in job or ranks > 1 else KEEP_FREED_MEMORY)
    common |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    common["HALOTILE_TOKEN"] = secrets.token_hex(8)
    command = [sys.executable, "-m", "bench.vae_worker", json.dumps(job)]
    workers = [
        subprocess.Popen(command, stdout=subprocess.PIPE, env=common | {"RANK": str(rank)})
        for rank in range(ranks)
    ]
    said = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        raise SystemExit(f"{' '.join(command)} failed")
    figures: Figures = json.loads(said[0])
    return figures


def median(figures: Figures) -> float:
    return float(statistics.median(figures["seconds"]))


def beside_diffusers(
    build: Path, rows: dict[str, tuple[str, list[int]]], device: str, compiles: bool
) -> None:
    print_header(
        "Model", "halotile, s", "diffusers, s", "Its layout", "Speed-up", "Over torch.compile"
    )
    for title, (name, shape) in rows.items():
        job: Figures = {"name": name, "shape": shape, "device": device, "runs": 3}
        ours = run(build, **job, tile={})
        theirs = {"NCHW": run(build, **job), "NHWC": run(build, **job, channels_last=True)}
        layout = min(theirs, key=lambda each: median(theirs[each]))
        times = (spread(each["seconds"]) for each in (ours, theirs[layout]))
        compiled = median(run(build, **job, compiles=True)) if compiles else None
        ratios = (ratio(each, median(ours)) for each in (median(theirs[layout]), compiled))
        print_row(title, *times, layout, *ratios)


def under_limits(build: Path, pattern: str) -> None:
    print_header(
        "KL decode",
        "Limit",
        "Peak, MiB",
        "Bytes a pixel",
        "Spilled, MiB",
        "Tera multiply-adds",
        "Seconds",
        "Time against unlimited",
    )
    for title, (side, backward, limits) in LIMITED.items():
        if not re.search(pattern, title):
            continue
        job: Figures = {
            "name": "kl_vae",
            "shape": [1, 4, side // 8, side // 8],
            "backward": backward,
        }
        unlimited = None
        for limit in [{}, *limits]:
            found = run(build, **job, tile=limit, runs=3 if side == 512 else 1)
            unlimited = unlimited or found
            print_row(
                title,
                limit.get("memory", "none") + (", no spilling" if "spill" in limit else ""),
                round(found["peak"] / MIB),
                round(found["peak"] / side**2),
                round(found["spilled"] / MIB),
                f"{found['multiply_adds'] / 1e12:.2f}",
                f"{median(found):.1f}",
                f"{median(found) / median(unlimited):.2f}x",
            )


def over_ranks(build: Path) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        print("\nvae-ranks: unmeasured, since it needs 2 cores")
        return
    print_header("KL decode, 512 x 512, a core a rank", "Seconds", "Work a second")
    found = run(build, 2, name="kl_vae", shape=[1, 4, 64, 64], runs=9)
    ways = {
        "One rank": ("alone", 1),
        "Two ranks": ("shared", 1),
        "Two processes, a picture each": ("apart", 2),
    }
    for title, (way, pictures) in ways.items():
        gain = pictures * statistics.median(found["alone"]) / statistics.median(found[way])
        print_row(title, spread(found[way]), f"{gain:.2f}x")


def compare_on_cpu(build: Path, pattern: str, compiles: bool) -> None:
    rows = {title: row for title, row in ON_CPU.items() if re.search(pattern, title)}
    beside_diffusers(build, rows, "cpu", compiles)


def compare_on_gpu(build: Path) -> None:
    beside_diffusers(build, ON_GPU, "cuda", compiles=False)
