"""Times the demo's training step and the kernels beside PyTorch, and prints Markdown tables."""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from bench import simulator, torch_ops
from bench.processes import KEEP_FREED_MEMORY, output_of, peak_mib

ROOT = Path(__file__).resolve().parent.parent
DEMO = ROOT / "examples" / "fashion.yaml"
STEPS, WARM_UP_STEPS, ROUNDS = 25, 5, 3
REPEATS, LEAST_SECONDS = 5, 0.15
TOLERANCE = 2e-4  # both sides round, and one dot product only estimates the error


def spread(values: list[float]) -> str:
    low, *_, high = statistics.quantiles(values, n=10, method="inclusive")
    figures = (f"{float(f'{value:.3g}'):g}" for value in (statistics.median(values), low, high))
    return "{} ({} to {})".format(*figures)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def describe_machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{processor[1] if processor else 'Unknown processor'}, "
        f"{len(os.sched_getaffinity(0))} cores; PyTorch {torch.__version__} with "
        f"{torch.get_num_threads()} threads and {torch.backends.cpu.get_cpu_capability()}; fp32."
    )


def compare_steps(build: Path, scratch: Path) -> None:
    def ours(ranks: int) -> tuple[list[str], Path]:
        out = Path(tempfile.mkdtemp(dir=scratch))
        keys = [f"out={out}", f"steps={STEPS}", f"ranks={ranks}", "sample_rows=0", "eval_samples=0"]
        return [str(build / "bin" / "halotile"), "train", str(DEMO), *keys], out

    def theirs(layout: str) -> list[str]:
        return [sys.executable, "-m", "bench.torch_step", str(DEMO), str(STEPS), layout]

    our_rates: dict[int, list[float]] = {2: [], 1: []}
    their_rates: dict[str, list[float]] = {"NCHW": [], "NHWC": []}
    for _ in range(ROUNDS):  # in turn, so that a busy spell of the machine hits both sides
        for ranks, rates in our_rates.items():
            command, out = ours(ranks)
            output_of(command)
            lines = (out / "metrics.jsonl").read_text().splitlines()[WARM_UP_STEPS:]
            rates += [json.loads(line)["images_per_second"] for line in lines]
        for layout, rates in their_rates.items():
            report = json.loads(output_of(theirs(layout)))
            rates += report["images_per_second"][WARM_UP_STEPS:]

    best = max(map(statistics.median, their_rates.values()))
    print_header("Demo training step", "Images/s", "Speed-up", "Peak MiB")
    for ranks, rates in our_rates.items():
        name = "halotile, 2 ranks (the demo)" if ranks == 2 else "halotile, 1 rank"
        ratio = statistics.median(rates) / best
        print_row(name, spread(rates), f"{ratio:.2f}x", f"{peak_mib(ours(ranks)[0]):.0f}")
    for layout, rates in their_rates.items():
        peak = peak_mib(theirs(layout))
        memory = f"{peak:.0f} ({peak - report['imported_mib']:.0f} beyond its imports)"
        ratio = statistics.median(rates) / best
        print_row(f"PyTorch eager, {layout}", spread(rates), f"{ratio:.2f}x", memory)


def time_our_kernel(build: Path, index: int, mode: str) -> tuple[list[float], list[float]]:
    options = {
        "filter": f"^{index}/{mode}/",
        "format": "json",
        "repetitions": REPEATS,
        "min_time": LEAST_SECONDS,
    }
    flags = [f"--benchmark_{key}={value}" for key, value in options.items()]
    report = json.loads(output_of([str(build / "bin" / "kernel_bench"), *flags]))
    runs = [run for run in report["benchmarks"] if run["run_type"] == "iteration"]
    fingerprints = [value for key, value in sorted(runs[0].items()) if key.startswith("dot")]
    return [run["real_time"] for run in runs], fingerprints


def compare_kernels(build: Path, pattern: str) -> None:
    rows = json.loads((ROOT / "bench" / "shapes.json").read_text())
    for mode, title in (("forward", "Forward"), ("training", "Forward and backward")):
        print_header(title, "halotile, ms", "PyTorch, ms", "Its layout", "Speed-up")
        for index, row in enumerate(rows):
            name = f"{row['op']} {row['name']}"
            if not re.search(pattern, name):
                continue
            ours, fingerprints = time_our_kernel(build, index, mode)
            peers = torch_ops.workloads(row, with_backward=mode == "training")
            error = min(peer.worst_error(fingerprints) for peer in peers.values())
            if not error < TOLERANCE:
                raise SystemExit(
                    f"{name}, {mode}: the results differ from PyTorch's by {error:.1e}"
                )
            times = {key: peer.milliseconds(REPEATS, LEAST_SECONDS) for key, peer in peers.items()}
            layout = min(times, key=lambda key: statistics.median(times[key]))
            ratio = statistics.median(times[layout]) / statistics.median(ours)
            print_row(name, spread(ours), spread(times[layout]), layout, f"{ratio:.2f}x")


def main() -> None:
    if not KEEP_FREED_MEMORY.items() <= os.environ.items():  # malloc reads these at start-up
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_FREED_MEMORY)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument(
        "--only", default="", help="'step', 'simulator', or a regular expression for kernel rows"
    )
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.only in ("", "step"):
        with tempfile.TemporaryDirectory() as scratch:
            compare_steps(arguments.build, Path(scratch))
    if arguments.only in ("", "simulator"):
        print_header("Simulator, million multiply-adds/s", "Default", "With --exact")
        for row in simulator.rows(arguments.build):
            print_row(*row)
    if arguments.only not in ("step", "simulator"):
        compare_kernels(arguments.build, arguments.only)


if __name__ == "__main__":
    main()
