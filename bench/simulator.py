"""How fast the GPU simulator runs CUTLASS's tensor-core GEMMs, with all of its checks on."""

import re
import statistics
from pathlib import Path

from bench.processes import output_of

SIZE = ["512", "512", "1024"]
REPEATS = 5


def millions_a_second(build: Path, program: str, options: list[str]) -> float:
    command = [str(build / "bin" / "gpusim"), *options, str(build / "gpusim" / "vendor" / program)]
    outputs = [output_of([*command, *SIZE]) for _ in range(REPEATS)]
    return statistics.median(float(re.findall(r"(\d+) million", text)[0]) for text in outputs)


def rows(build: Path) -> list[list[str]]:
    return [
        [name, *(f"{millions_a_second(build, name, how):.0f}" for how in ([], ["--exact"]))]
        for name in ("cutlass_sm80", "cutlass_sm90")
    ]
