"""Checks that each layer includes only the layers below it, and clients only the public header."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)

# Each may use those before it. "halotile" is include/halotile.
LIBRARY = ["halotile", "runtime", "kernels", "comm", "vae", "capi"]
TRAINER = [
    "base",
    "files",
    "device",
    "data",
    "model",
    "diffusion",
    "doctor",
    "tune",
    "vae",
    "run",
    "main.cpp",
]
VAE = ["graph", "layers", "families", "schedule", "run"]
SIMULATOR = ["base", "ptx", "memory", "machine", "isa", "runtime", "main.cpp"]
CLIENTS = ["train", "tests", "bench"]
# The fuzz targets call the parsers in these directly.
FUZZED = [["train", "base"], ["train", "files"], ["train", "data"], ["comm", "control"]]


def may_include(source: list[str], target: list[str]) -> bool:
    if source[0] == target[0] == "vae":
        return target[1] in VAE[: VAE.index(source[1]) + 1]
    if source[0] in LIBRARY:
        return target[0] in LIBRARY[: LIBRARY.index(source[0]) + 1]
    if source[0] == target[0] == "train":
        return target[1] in TRAINER[: TRAINER.index(source[1]) + 1]
    if source[:2] == ["tests", "gpusim"] and source[2] in SIMULATOR:
        below = SIMULATOR[: SIMULATOR.index(source[2]) + 1]
        return target == ["cuda_calls.inc"] or (target[:2] == source[:2] and target[2] in below)
    if source[:2] == ["tests", "gpusim"]:  # the programs that test it
        return len(target) == 1 or (target[:2] == source[:2] and target[2] not in SIMULATOR)
    if source[:2] == ["tests", "fuzz"] and target[:2] in FUZZED:
        return True
    return target[0] in ("halotile", source[0])


def violations() -> Iterator[str]:
    for folder in ["include", *LIBRARY[1:], *CLIENTS]:
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix not in (".h", ".hpp", ".c", ".cpp", ".cu", ".cuh"):
                continue
            name = path.relative_to(ROOT).as_posix()
            for target in INCLUDE.findall(path.read_text()):
                if not may_include(name.removeprefix("include/").split("/"), target.split("/")):
                    yield f"{name} must not include {target}"


if __name__ == "__main__":
    sys.exit("\n".join(violations()) or None)
