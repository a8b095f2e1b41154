"""What can be known of the CUDA kernels' speed without a GPU: their machine code, and the
simulator's counts at the benchmarks' shapes."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from bench import machine_code, rows
from bench.processes import output_of
from bench.studies import STUDIES
from bench.tables import print_header, print_row

Launch = dict[str, Any]
SECTOR_BYTES = 32
REDUCTIONS = re.compile(r"::(sum_slabs|group_norm_rows|group_norm_backward_rows)<")
# A row that memory bounds runs whole, at these sizes at most. Of the others, a few blocks do.
WHOLE_RUN_SIZES = {"batch": 1, "side": 128, "rows": 4608}
SOME_BLOCKS = ("--blocks=0,1,14,15", "--blocks-over=16")


def print_machine_code(build: Path, architecture: str) -> None:
    print_header(
        f"{architecture} kernel, bf16",
        "Registers",
        "Spilled bytes",
        "The study's",
        "Instructions per matrix instruction",
        "The study's",
        "Ratio",
        "Serialised",
    )
    for kernel in machine_code.kernels(build / "lib" / "libhalotile_cuda.so", architecture):
        if kernel.dtype != "bf16" or not (kernel.main_loop or kernel.stack_bytes):
            continue
        ours = kernel.per_matrix_instruction if kernel.main_loop else 0
        cells = [kernel.name, kernel.registers, kernel.stack_bytes, "", f"{ours:.2f}", "", ""]
        if study := STUDIES[architecture].get(kernel.name):
            cells[3] = study.stack_bytes
            cells[5:] = (
                f"{study.per_matrix_instruction:.2f}",
                f"{ours / study.per_matrix_instruction:.2f}",
            )
        print_row(*cells, "yes" if kernel.serialised else "no")


def launches(build: Path, row: rows.Row, *options: str) -> list[Launch]:
    with tempfile.TemporaryDirectory() as scratch:
        shapes, counters = Path(scratch) / "shapes.json", Path(scratch) / "counters.jsonl"
        shapes.write_text(json.dumps([row]))
        simulator = [build / "bin" / "gpusim", "--arch=sm_80", f"--counters={counters}", *options]
        workload = [build / "bin" / "kernel_bench", "cuda", shapes, "0/training"]
        output_of([*map(str, [*simulator, *workload])])
        return [json.loads(line) for line in counters.read_text().splitlines()]


def conflicts(found: list[Launch]) -> list[int]:
    """A reduction's main loop uses no shared memory; its threads meet there once, at the end."""
    at_ends = [each for each in found if REDUCTIONS.search(each["kernel"])]
    total, after = (sum(each["bank_conflicts"] for each in some) for some in (found, at_ends))
    return [total - after, after]


def measure(build: Path, row: rows.Row) -> tuple[list[Launch], list[float]]:
    """The launches, and if memory bounds the row, its traffic without and with cache hits."""
    small = rows.shrunk(row, WHOLE_RUN_SIZES)
    least = rows.least_bytes(small, "training")
    if least is None:
        return launches(build, row, *SOME_BLOCKS), []
    found = launches(build, small)
    missed = sum(each["global_sectors_missed"] for each in found)
    asked = sum(each["global_sectors_read"] + each["global_sectors_written"] for each in found)
    return found, [SECTOR_BYTES * sectors / least for sectors in (missed, asked)]


def print_counts(build: Path, pattern: str) -> None:
    print_header(
        "Simulated, with backward",
        "Bank conflicts",
        "Those that end a reduction",
        "Memory traffic over the least",
        "With cache hits",
    )
    for _, row in rows.chosen(rows.GPU_SHAPES, "forward", pattern):
        if row.get("vendor"):
            continue
        found, traffic = measure(build, row)
        print_row(
            rows.title(row), *conflicts(found), *([f"{each:.2f}" for each in traffic] or ["", ""])
        )


def print_all(build: Path, pattern: str) -> None:
    for architecture in STUDIES:
        print_machine_code(build, architecture)
    print_counts(build, pattern)
