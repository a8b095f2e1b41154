"""Times single ops beside PyTorch, after checking that both give the same results."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from bench import rows, torch_ops
from bench.processes import output_of
from bench.rows import Row
from bench.tables import print_header, print_row, spread

REPEATS = {"cpu": 2, "cuda": 5}
CPU_ROUNDS = 3
LEAST_SECONDS = {"cpu": 0.1, "cuda": 0.02}
# Both sides round, and one dot product only estimates the error.
TOLERANCE = {"cpu": 2e-4, "cuda": 3e-2}
REHEARSAL_SIZES = {"batch": 1, "heads": 1, "queries": 32, "keys": 112, "side": 4, "rows": 16}
REHEARSAL_SIZES |= {"inputs": 32, "outputs": 32, "groups": 32, "channels": 64, "height": 4}


def time_ours(
    build: Path, device: str, shapes: Path, entry: str
) -> tuple[list[float], list[float]]:
    """Milliseconds, and the fingerprints of the results."""
    options = {
        "filter": f"^{entry}/",
        "format": "json",
        "repetitions": REPEATS[device],
        "min_time": LEAST_SECONDS[device],
    }
    flags = [f"--benchmark_{key}={value}" for key, value in options.items()]
    command = [str(build / "bin" / "kernel_bench"), device, str(shapes), *flags]
    report = json.loads(output_of(command))
    runs = [run for run in report["benchmarks"] if run["run_type"] == "iteration"]
    fingerprints = [value for key, value in sorted(runs[0].items()) if key.startswith("dot")]
    return [run["real_time"] for run in runs], fingerprints


def agreeing_peers(
    row: Row, mode: str, fingerprints: list[float], device: str, peer_device: str
) -> dict[str, Callable[[], object]]:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    peers = torch_ops.workloads(row, mode == "training", peer_device, dtype)
    errors = {}
    for name, peer in peers.items():
        try:
            errors[name] = peer.worst_error(fingerprints)
        except RuntimeError:
            if peer.variant.attention is None:  # a forced backend may lack the shape
                raise
    error = min(errors.values())
    if not error < TOLERANCE[device]:
        raise RuntimeError(
            f"{rows.title(row)}, {mode}: results differ from PyTorch's by {error:.1e}"
        )
    return {name: peers[name].run for name in errors}


def time_theirs(
    peers: dict[str, Callable[[], object]], device: str, peer_device: str
) -> dict[str, list[float]]:
    return {
        name: torch_ops.milliseconds(run, peer_device, REPEATS[device], LEAST_SECONDS[device])
        for name, run in peers.items()
    }


def time_in_turn(
    build: Path, index: int, row: Row, mode: str
) -> tuple[list[float], dict[str, list[float]]]:
    """On the CPU, where a busy spell of the machine should hit both sides."""
    ours: list[float] = []
    theirs: dict[str, list[float]] = defaultdict(list)
    peers = None
    for _ in range(CPU_ROUNDS):
        times, fingerprints = time_ours(build, "cpu", rows.CPU_SHAPES, f"{index}/{mode}")
        ours += times
        peers = peers or agreeing_peers(row, mode, fingerprints, "cpu", "cpu")
        for name, times in time_theirs(peers, "cpu", "cpu").items():
            theirs[name] += times
    return ours, theirs


def against_the_best(ours: list[float], theirs: dict[str, list[float]]) -> list[str]:
    best = min(theirs, key=lambda name: statistics.median(theirs[name]))
    ratio = statistics.median(theirs[best]) / statistics.median(ours)
    return [spread(theirs[best]), best, f"{ratio:.2f}x"]


def compare_on_cpu(build: Path, pattern: str) -> None:
    limits = json.loads(output_of([str(build / "bin" / "machine_limits")]))
    most_products, most_bytes = limits["multiply_adds"], limits["bytes"]
    print(
        f"\nAt most {2 * most_products / 1e9:.0f} GFLOP/s, and {most_bytes / 1e9:.1f} GB/s copied."
    )
    for mode, heading in rows.MODES.items():
        print_header(
            heading, "halotile, ms", "PyTorch, ms", "Its layout", "Speed-up", "Of the limit"
        )
        for index, row in rows.chosen(rows.CPU_SHAPES, mode, pattern):
            ours, theirs = time_in_turn(build, index, row, mode)
            products, moved = rows.work_on_cpu(row, mode)
            least, limit = max(
                (products / most_products, "arithmetic"), (moved / most_bytes, "copy")
            )
            share = f"{1000 * least / statistics.median(ours):.0%} {limit}"
            print_row(rows.title(row), spread(ours), *against_the_best(ours, theirs), share)


def copy_bytes_a_millisecond(device: str) -> float:
    source = torch.zeros(2**28 if device == "cuda" else 2**20, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    times = torch_ops.milliseconds(
        lambda: target.copy_(source), device, REPEATS["cuda"], LEAST_SECONDS["cuda"]
    )
    return 2 * len(source) / statistics.median(times)


def yardsticks(
    row: Row, mode: str, ms: dict[str, float], forward_ms: dict[str, float], copy_rate: float
) -> str:
    """Speeds as multiples of those that set the targets; with backward, of that pass alone."""
    backward = mode == "training"
    own = {
        name: time - (forward_ms.get(name, math.nan) if backward else 0)
        for name, time in ms.items()
    }
    ours = own["halotile"]
    found = []
    for peer in ("FlashAttention-2", "cuDNN", "plain products"):
        if peer in own:
            found.append(f"{own[peer] / ours:.2f}x {peer}")
    if least := rows.least_bytes(row, mode):
        least -= backward * (rows.least_bytes(row, "forward") or 0)
        found.append(f"{least / ours / copy_rate:.2f}x a copy")
    elif row["op"] == "conv":
        products = (
            row["batch"]
            * ((row["side"] << row.get("upsample", 0)) // row["stride"] * row["kernel"]) ** 2
            * row["inputs"]
            * row["outputs"]
        )
        found.append(f"{2 * products * (1 + backward) / ours / 1e9:.0f} TFLOP/s")
    if len(row.get("study_us", [])) > backward:
        found.append(f"{row['study_us'][backward] / 1000 / ours:.2f}x the sm_80 study")
    if len(row.get("hopper_study_us", [])) > backward:
        found.append(f"{row['hopper_study_us'][backward] / 1000 / ours:.2f}x the sm_90a study")
    return ", ".join(found)


def compare_on_gpu(build: Path, pattern: str, scratch: Path, peer_device: str) -> None:
    shapes = rows.GPU_SHAPES
    if peer_device == "cpu":
        small = [rows.shrunk(row, REHEARSAL_SIZES) for row in json.loads(shapes.read_text())]
        (shapes := scratch / "rehearsal.json").write_text(json.dumps(small))
    copy_rate = copy_bytes_a_millisecond(peer_device)
    failures = 0
    forward_ms: dict[int, dict[str, float]] = {}
    for mode, heading in rows.MODES.items():
        print_header(
            f"{heading}, bf16",
            "halotile, ms",
            "PyTorch, ms",
            "Its best",
            "Speed-up",
            "This pass alone",
        )
        for index, row in rows.chosen(shapes, mode, pattern):
            try:  # time on a GPU is scarce, so one row's failure must not cost the rest
                ours, fingerprints = time_ours(build, "cuda", shapes, f"{index}/{mode}")
                theirs = (
                    time_theirs(
                        agreeing_peers(row, mode, fingerprints, "cuda", peer_device),
                        "cuda",
                        peer_device,
                    )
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
            ms = {
                name: statistics.median(each)
                for name, each in (theirs | {"halotile": ours}).items()
            }
            beside = yardsticks(row, mode, ms, forward_ms.setdefault(index, ms), copy_rate)
            print_row(rows.title(row), spread(ours), *peer, beside)
    if failures:
        raise SystemExit(f"{failures} rows failed")
