"""Runs a command, and measures the memory of all its processes together."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

# Keeps freed memory in the process, which spares PyTorch the page faults that halotile's
# preallocated outputs do not pay.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def usual_variables() -> dict[str, str]:
    """This process's, with the default malloc."""
    return {key: value for key, value in os.environ.items() if key not in KEEP_FREED_MEMORY}


def status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def with_package(build: Path) -> dict[str, str]:
    """The variables with which a command imports this build's halotile."""
    package = Path(__file__).resolve().parent.parent / "bindings" / "python"
    return {
        "HALOTILE_LIBRARY": str(build / "lib" / "libhalotile.so"),
        "PYTHONPATH": ":".join([str(package), *sys.path]),
    }


def resident_mib(pid: int) -> float:
    """Of a process and its descendants, with each shared page counted once."""
    total = 0.0
    with suppress(FileNotFoundError, ProcessLookupError):  # it may end at any moment
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                total += int(line.split()[1]) / 1024
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        total += sum(resident_mib(int(child)) for child in children)
    return total


def output_of(command: list[str], settings: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (settings or {})
    )
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def peak_mib(command: list[str]) -> float:
    """Polling slows the command, so time it in another run."""
    environment = usual_variables()
    quiet = subprocess.DEVNULL
    peak = 0.0
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, env=environment) as process:
        while process.poll() is None:
            peak = max(peak, resident_mib(process.pid))
            time.sleep(0.01)
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed")
    return peak
