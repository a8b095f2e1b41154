"""Times single ops beside PyTorch, after checking that both give the same results."""

import json
import statistics
from pathlib import Path

import torch

from bench import rows, torch_ops
from bench.processes import output_of
from bench.rows import Row
from bench.tables import print_header, print_row, spread

REPEATS = 5
LEAST_SECONDS = {"cpu": 0.15, "cuda": 0.02}
# Both sides round, and one dot product only estimates the error.
TOLERANCE = {"cpu": 2e-4, "cuda": 3e-2}
REHEARSAL_SIZES = {"batch": 1, "heads": 1, "queries": 32, "keys": 112, "side": 4, "rows": 16}
REHEARSAL_SIZES |= {"inputs": 32, "outputs": 32, "groups": 32, "channels": 64}


def time_ours(
    build: Path, device: str, shapes: Path, entry: str
) -> tuple[list[float], list[float]]:
    """Milliseconds, and the fingerprints of the results."""
    options = {
        "filter": f"^{entry}/",
        "format": "json",
        "repetitions": REPEATS,
        "min_time": LEAST_SECONDS[device],
    }
    flags = [f"--benchmark_{key}={value}" for key, value in options.items()]
    command = [str(build / "bin" / "kernel_bench"), device, str(shapes), *flags]
    report = json.loads(output_of(command))
    runs = [run for run in report["benchmarks"] if run["run_type"] == "iteration"]
    fingerprints = [value for key, value in sorted(runs[0].items()) if key.startswith("dot")]
    return [run["real_time"] for run in runs], fingerprints


def time_theirs(
    row: Row, mode: str, fingerprints: list[float], device: str, peer_device: str
) -> dict[str, list[float]]:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    peers = torch_ops.workloads(row, mode == "training", peer_device, dtype)
    error = min(peer.worst_error(fingerprints) for peer in peers.values())
    if not error < TOLERANCE[device]:
        raise RuntimeError(
            f"{rows.title(row)}, {mode}: results differ from PyTorch's by {error:.1e}"
        )
    return {
        name: torch_ops.milliseconds(peer.run, peer_device, REPEATS, LEAST_SECONDS[device])
        for name, peer in peers.items()
    }


def against_the_best(ours: list[float], theirs: dict[str, list[float]]) -> list[str]:
    best = min(theirs, key=lambda name: statistics.median(theirs[name]))
    ratio = statistics.median(theirs[best]) / statistics.median(ours)
    return [spread(theirs[best]), best, f"{ratio:.2f}x"]


def compare_on_cpu(build: Path, pattern: str) -> None:
    for mode, heading in rows.MODES.items():
        print_header(heading, "halotile, ms", "PyTorch, ms", "Its layout", "Speed-up")
        for index, row in rows.chosen(rows.CPU_SHAPES, mode, pattern):
            ours, fingerprints = time_ours(build, "cpu", rows.CPU_SHAPES, f"{index}/{mode}")
            theirs = time_theirs(row, mode, fingerprints, "cpu", "cpu")
            print_row(rows.title(row), spread(ours), *against_the_best(ours, theirs))


def copy_bytes_a_millisecond(device: str) -> float:
    source = torch.zeros(2**28 if device == "cuda" else 2**20, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    times = torch_ops.milliseconds(
        lambda: target.copy_(source), device, REPEATS, LEAST_SECONDS["cuda"]
    )
    return 2 * len(source) / statistics.median(times)


def yardsticks(
    row: Row, mode: str, ms: float, theirs: dict[str, list[float]], copy_rate: float
) -> str:
    """Speeds as multiples of those that the targets are set by."""
    found = {}
    if "FlashAttention-2" in theirs:
        found["FlashAttention-2"] = statistics.median(theirs["FlashAttention-2"]) / ms
    if least := rows.least_bytes(row, mode):
        found["a copy"] = least / ms / copy_rate
    passes = 1 if mode == "forward" else 2
    if len(row.get("study_us", [])) >= passes:
        found["the study on Hopper"] = sum(row["study_us"][:passes]) / 1000 / ms
    return ", ".join(f"{ratio:.2f}x {name}" for name, ratio in found.items())


def compare_on_gpu(build: Path, pattern: str, scratch: Path, peer_device: str) -> None:
    shapes = rows.GPU_SHAPES
    if peer_device == "cpu":
        small = [rows.shrunk(row, REHEARSAL_SIZES) for row in json.loads(shapes.read_text())]
        (shapes := scratch / "rehearsal.json").write_text(json.dumps(small))
    copy_rate = copy_bytes_a_millisecond(peer_device)
    failures = 0
    for mode, heading in rows.MODES.items():
        print_header(
            f"{heading}, bf16", "halotile, ms", "PyTorch, ms", "Its best", "Speed-up", "Beside"
        )
        for index, row in rows.chosen(shapes, mode, pattern):
            try:  # time on a GPU is scarce, so one row's failure must not cost the rest
                ours, fingerprints = time_ours(build, "cuda", shapes, f"{index}/{mode}")
                theirs = (
                    time_theirs(row, mode, fingerprints, "cuda", peer_device)
                    if fingerprints
                    else {}
                )
            except (RuntimeError, SystemExit) as error:
                failures += 1
                print_row(
                    rows.title(row), "FAILED: " + " ".join(str(error).split()), "", "", "", ""
                )
                continue
            peer = against_the_best(ours, theirs) if theirs else ["", "", ""]
            beside = yardsticks(row, mode, statistics.median(ours), theirs, copy_rate)
            print_row(rows.title(row), spread(ours), *peer, beside)
    if failures:
        raise SystemExit(f"{failures} rows failed")
