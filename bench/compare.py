"""Times training steps and kernels beside PyTorch, and prints Markdown tables."""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import torch

from bench import (
    collectives,
    control,
    estimate,
    evidence,
    kernels,
    patched,
    sd2,
    sharding,
    simulator,
    start_up,
    steps,
    vae,
)
from bench.processes import KEEP_FREED_MEMORY, output_of, with_package
from bench.tables import captured, print_header, print_row

ROOT = Path(__file__).resolve().parent.parent
PARTS = (
    "step",
    "sd2",
    "start-up",
    "patched",
    "kernels",
    "bf16",
    "cliffs",
    "growth",
    "collectives",
    "control",
    "sharding",
    "hooks",
    "vae",
    "vae-limits",
    "vae-ranks",
    "simulator",
    "evidence",
    "estimate",
    "gpu-step",
    "gpu-sd2",
    "gpu-patched",
    "gpu-kernels",
    "gpu-sharding",
    "gpu-vae",
)


def describe_machine() -> str:
    known = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{known.get('model name', 'Unknown processor')} "
        f"(family {known.get('cpu family')}, model {known.get('model')}), "
        f"{len(os.sched_getaffinity(0))} cores, {gpu}; PyTorch {torch.__version__} with "
        f"{torch.get_num_threads()} threads and {torch.backends.cpu.get_cpu_capability()}."
    )


def run_part(part: str, build: Path, rows: str, compiles: bool, scratch: Path) -> None:
    # Under the simulator, the GPU's parts are rehearsed with PyTorch on the CPU.
    peer_device = "cpu" if "GPUSIM_ARCH" in os.environ else "cuda"
    if part == "step":
        steps.compare_on_cpu(build, scratch, compiles)
    elif part == "sd2":
        sd2.compare(build, scratch, "cpu", compiles)
    elif part == "start-up":
        start_up.measure(build, scratch)
    elif part == "patched":
        patched.compare(build, "cpu")
    elif part == "kernels":
        kernels.compare_on_cpu(build, rows)
    elif part in ("bf16", "cliffs", "growth", "hooks"):
        print(output_of([sys.executable, "-m", f"bench.{part}"], with_package(build)), end="")
    elif part == "collectives":
        collectives.compare(build, scratch)
    elif part == "control":
        control.measure(build)
    elif part == "sharding":
        sharding.compare(build, scratch, "cpu")
    elif part == "vae":
        vae.compare_on_cpu(build, rows, compiles)
    elif part == "vae-limits":
        vae.under_limits(build, rows)
    elif part == "vae-ranks":
        vae.over_ranks(build)
    elif part == "estimate":
        estimate.print_all(build, scratch)
    elif part == "simulator":
        print_header("Simulator, million multiply-adds/s", "Default", "With --exact")
        for row in simulator.rows(build):
            print_row(*row)
    elif part == "evidence":
        evidence.print_all(build, rows)
    elif peer_device == "cuda" and not torch.cuda.is_available():
        print(f"\n{part}: unmeasured, since PyTorch finds no GPU")
    elif part == "gpu-sd2":
        sd2.compare(build, scratch, "cuda", compiles=False)
    elif part == "gpu-patched":
        patched.compare(build, "cuda")
    elif part == "gpu-sharding":
        sharding.compare(build, scratch, "cuda")
    elif part == "gpu-vae":
        vae.compare_on_gpu(build)
    elif part == "gpu-step":
        steps.compare_on_gpu(build, scratch, peer_device)
    else:
        kernels.compare_on_gpu(build, rows, scratch, peer_device)


def main() -> None:
    if not KEEP_FREED_MEMORY.items() <= os.environ.items():  # malloc reads these at start-up
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_FREED_MEMORY)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", default="", help="a regular expression for the rows to run")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--page", type=Path, help="whose tables to rewrite, if all their rows run")
    arguments = parser.parse_args()
    print(machine := describe_machine(), flush=True)
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as scratch, captured(echo=True) as tables:
            run_part(part, arguments.build, arguments.rows, not arguments.no_compile, Path(scratch))
        if arguments.page and not arguments.rows and "|" in tables.getvalue():
            from bench import report  # the kit's machine need not have what it draws with

            source = "Computed, not measured." if part == "estimate" else machine
            report.update(arguments.page, part, source, tables.getvalue())


if __name__ == "__main__":
    main()
