"""Runs CUDA programs under gpusim."""

import json
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import BUILD

HERE = Path(__file__).resolve().parent
GPUSIM = BUILD / "bin" / "gpusim"
FAULT = 70
PATIENCE = 600  # seconds; only a hang takes this long

needs_programs = pytest.mark.skipif(
    not (BUILD / "gpusim").is_dir(),
    reason="the simulator's programs need CUDA 13, and a build without sanitizers",
)


def program(name):
    return BUILD / "gpusim" / name


def run(*arguments, patience=PATIENCE, **options):
    """Runs gpusim. `blocks_over=4` is --blocks-over=4, and `dry=True` is --dry."""
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value is not False
    ]
    command = [GPUSIM, *flags, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=patience, check=False)


def passes(*arguments, **options):
    """The output of a run that must end well, with no report."""
    result = run(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


def records(option, *arguments, **options):
    """The result of a run, and the lines that it wrote for `option`, such as counters."""
    with tempfile.NamedTemporaryFile("r") as file:
        result = run(*arguments, **options, **{option: file.name})
        return result, [json.loads(line) for line in file]
