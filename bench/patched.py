"""Times diffusers' models with and without ht.patch, by way of `python -m halotile.check`."""

import json
import re
import sys
import tempfile
from pathlib import Path

from bench.processes import output_of, with_package
from bench.tables import print_header, print_row

ROOT = Path(__file__).resolve().parent.parent
FULL_WIDTH = ROOT / "bench" / "sd2_unet.json"
TINY = ROOT / "tests" / "python" / "models.json"
SIZES = {"cpu": ["--side=32"], "cuda": ["--side=64", "--batch=4", "--precision=bf16"]}


def print_model(build: Path, title: str, config: Path, *options: str) -> None:
    command = [sys.executable, "-m", "halotile.check", str(config), *options]
    said = output_of(command, with_package(build))
    times, kept = (line.split() for line in re.findall(r", (?:ms|MiB) +(.*)", said))
    print_row(title, *times[:3], *kept[:3])


def compare(build: Path, device: str) -> None:
    print_header(
        "Forward and backward",
        "PyTorch, ms",
        "Patched, ms",
        "Speed-up",
        "PyTorch keeps, MiB",
        "Patched, MiB",
        "Less by",
    )
    common = [f"--device={device}"]
    print_model(build, "SD2 UNet, full width", FULL_WIDTH, *common, *SIZES[device], "--repeats=5")
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("sd2_unet", "sana", "flux", "wan"):
            config = Path(scratch) / f"{name}.json"
            config.write_text(json.dumps(json.loads(TINY.read_text())[name]))
            print_model(build, f"tiny {name}", config, *common, "--side=4", "--repeats=50")
