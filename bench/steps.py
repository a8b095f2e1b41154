"""Times a whole training step beside PyTorch."""

import gzip
import json
import random
import statistics
import struct
import sys
import tempfile
from pathlib import Path

from bench.processes import output_of, peak_mib
from bench.tables import print_header, print_row, ratio, spread

HERE = Path(__file__).resolve().parent
DEMO = HERE.parent / "examples" / "fashion.yaml"
STEPS, WARM_UP_STEPS, ROUNDS = 25, 5, 3


def our_command(build: Path, config: Path, scratch: Path, *keys: str) -> list[str]:
    common = [f"steps={STEPS}", "sample_rows=0", "eval_samples=0"]
    out = tempfile.mkdtemp(dir=scratch)
    return [str(build / "bin" / "halotile"), "train", str(config), *common, *keys, f"out={out}"]


def our_rates(command: list[str]) -> list[float]:
    output_of(command)
    lines = (Path(command[-1].removeprefix("out=")) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["images_per_second"] for line in lines[WARM_UP_STEPS:]]


def their_command(config: Path, layout: str, *options: str) -> list[str]:
    return [sys.executable, "-m", "bench.torch_step", str(config), str(STEPS), layout, *options]


def compare_on_cpu(build: Path, scratch: Path, compiles: bool) -> None:
    def demo_on(ranks: int) -> list[str]:
        return our_command(build, DEMO, scratch, "device=cpu", f"ranks={ranks}")

    ours: dict[int, list[float]] = {2: [], 1: []}
    peers = {f"PyTorch eager, {each}": their_command(DEMO, each) for each in ("NCHW", "NHWC")}
    eager = [*peers]
    if compiles:  # it picks its own layout
        peers["torch.compile"] = their_command(DEMO, "NCHW", "--compile")
    theirs: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(ROUNDS):  # in turn, so that a busy spell of the machine hits both sides
        for ranks, rates in ours.items():
            rates += our_rates(demo_on(ranks))
        for name, rates in theirs.items():
            report = json.loads(output_of(peers[name]))
            rates += report["images_per_second"][WARM_UP_STEPS:]

    def print_rates(name: str, rates: list[float], memory: str) -> None:
        rate, best = statistics.median(rates), max(statistics.median(theirs[n]) for n in eager)
        compiled = statistics.median(theirs["torch.compile"]) if compiles else None
        print_row(name, spread(rates), ratio(rate, best), ratio(rate, compiled), memory)

    print_header("Demo training step", "Images/s", "Speed-up", "Over torch.compile", "Peak MiB")
    for ranks, rates in ours.items():
        name = "halotile, 2 ranks (the demo)" if ranks == 2 else "halotile, 1 rank"
        print_rates(name, rates, f"{peak_mib(demo_on(ranks)):.0f}")
    for name, rates in theirs.items():
        peak = peak_mib(peers[name])
        print_rates(name, rates, f"{peak:.0f} ({peak - report['imported_mib']:.0f} beyond imports)")


def write_noise(folder: Path, side: int, count: int = 512) -> None:
    """A GPU machine need not have a data set, and the speed does not depend on the pictures."""
    files = {
        "images-idx3": struct.pack(">4I", 0x803, count, side, side)
        + random.randbytes(count * side**2),
        "labels-idx1": struct.pack(">2I", 0x801, count) + bytes(i % 10 for i in range(count)),
    }
    for kind, contents in files.items():
        (folder / f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(contents, 1))


def compare_on_gpu(build: Path, scratch: Path, peer_device: str) -> None:
    """A rehearsal has its peer on the CPU, and takes a tiny model."""
    config, side = (
        (HERE / "gpu_step.yaml", 64) if peer_device == "cuda" else (HERE / "rehearsal_step.yaml", 4)
    )
    write_noise(scratch, side)
    ours = our_rates(our_command(build, config, scratch, "device=cuda", f"data={scratch}"))
    theirs = {}
    for layout in ("NCHW", "NHWC"):
        command = their_command(config, layout, f"--device={peer_device}", f"--data={scratch}")
        theirs[layout] = json.loads(output_of(command))["images_per_second"][WARM_UP_STEPS:]
    best = max(map(statistics.median, theirs.values()))
    print_header(f"Training step of {config.name}", "Images/s", "Speed-up")
    rows = {"halotile": ours} | {f"PyTorch eager, {key}": rates for key, rates in theirs.items()}
    for name, rates in rows.items():
        print_row(name, spread(rates), f"{statistics.median(rates) / best:.2f}x")
