"""Runs halotile's tests and benchmarks on this machine's GPU, most important first, and writes a
report as it goes."""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

KIT = Path(__file__).resolve().parent
USUAL_MINUTES = 8.5
IS_REHEARSAL = "GPUSIM_ARCH" in os.environ
FIND_GPU = """import ctypes, sys
library = ctypes.CDLL("build/lib/libhalotile.so.1")
library.ht_last_error.restype = ctypes.c_char_p
first_gpu, memory = ctypes.c_int64(2), ctypes.c_void_p()
if library.ht_allocate(first_gpu, ctypes.c_size_t(1), ctypes.byref(memory)):
    sys.exit(library.ht_last_error().decode())
"""
PYTORCH_TESTS = [
    f"tests/python/test_{each}.py" for each in ("adapter", "models", "ops", "patching")
]
PYTORCH_RANK_TESTS = ["tests/python/test_group.py", "tests/python/test_backend.py"]
SHARDING_TESTS = sorted(str(each) for each in KIT.glob("tests/python/test_*shard*.py"))
VAE_TESTS = ["tests/python/test_vae_results.py", "tests/python/test_vae_use.py"]
BRIEF = ["env", "HALOTILE_TEST_BRIEF=1"]


@dataclass
class Step:
    title: str
    seconds: int  # at most, so that one that hangs leaves time for the rest
    command: list[str]
    skipped_because: str = ""


def gtest(layer: str, tests: str = "*") -> list[str]:
    on_gpu = ":".join(f"{each}/cuda*" for each in tests.split(":"))
    return [f"build/bin/{layer}_tests", f"--gtest_filter={on_gpu}", "--gtest_brief=1"]


def sanitizer(tool: str, seconds: int, tests: str) -> Step:
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    command = [
        *BRIEF,
        str(program),
        f"--tool={tool}",
        "--error-exitcode=1",
        *gtest("kernels", tests),
    ]
    reason = "it needs a real GPU" if IS_REHEARSAL else "" if program else "it is not installed"
    return Step(f"compute-sanitizer's {tool}", seconds, command, reason)


def steps() -> list[Step]:
    bench = [sys.executable, "-m", "bench.compare", "--only"]
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    through_pytorch = ["env", "HALOTILE_TEST_DEVICE=cuda", *pytest, "-m", "not slow and not full"]
    on_nccl = [*pytest, "-m", "not full", "-k", "(nccl or gpu) and not hosts"]
    without_pytorch = "PyTorch's CUDA build needs a real GPU" if IS_REHEARSAL else ""
    return [
        Step("Self-check", 20, ["build/bin/halotile", "doctor"]),
        Step("Kernel tests", 80, [*(BRIEF if IS_REHEARSAL else []), *gtest("kernels")]),
        Step("Kernels beside PyTorch", 190, [*bench, "gpu-kernels"]),
        Step("PyTorch tests", 90, [*through_pytorch, *PYTORCH_TESTS], without_pytorch),
        Step("NCCL: results", 90, [*on_nccl, "tests/ranks/test_transports.py"]),
        Step("NCCL: faults", 120, [*on_nccl, "tests/ranks/test_harm.py"]),
        Step("Patched models beside PyTorch", 90, [*bench, "gpu-patched"], without_pytorch),
        Step("VAE tests", 40, [*(BRIEF if IS_REHEARSAL else []), *gtest("vae")]),
        Step("Wrong calls", 20, gtest("abi")),
        Step("VAEs beside diffusers", 120, [*bench, "gpu-vae"], without_pytorch),
        Step("VAEs from PyTorch", 90, [*through_pytorch, *VAE_TESTS], without_pytorch),
        Step(
            "NCCL: the VAE",
            30,
            [*pytest, "-m", "not full", "-k", "nccl", "tests/vae/test_devices.py"],
        ),
        Step("Stream tests", 10, gtest("runtime")),
        Step("Group tests", 10, gtest("comm")),
        Step("Trainer tests", 60, [*pytest, "tests/train/test_cuda.py"]),
        Step("NCCL: the trainer", 30, [*on_nccl, "tests/ranks/test_trainer.py"]),
        Step("NCCL: from PyTorch", 120, [*through_pytorch, *PYTORCH_RANK_TESTS], without_pytorch),
        Step("Sharding from PyTorch", 240, [*through_pytorch, *SHARDING_TESTS], without_pytorch),
        Step("Sharding beside FSDP2", 120, [*bench, "gpu-sharding"], without_pytorch),
        Step("NCCL: as its double behaves", 60, [*pytest, "tests/gpusim/test_nccl.py"]),
        Step("Tuning tests", 60, [*pytest, "tests/train/test_tune.py"]),
        Step("A training step beside PyTorch", 60, [*bench, "gpu-step"]),
        Step("Stable Diffusion 2 beside PyTorch", 180, [*bench, "gpu-sd2"], without_pytorch),
        sanitizer("memcheck", 40, "*.Tiles*:*.Match*Fp64"),
        sanitizer("racecheck", 25, "*.Tiles*:GroupNorm.MatchesFp64"),
        sanitizer("synccheck", 10, "*.Tiles*"),
        Step(
            "Tensors of several gigabytes",
            120,
            gtest("huge"),
            "it needs a real GPU" if IS_REHEARSAL else "",
        ),
    ]


def set_environment(say: Callable[[str], None]) -> None:
    def extend(name: str, folders: list[Path]) -> None:
        os.environ[name] = ":".join(filter(None, [os.environ.get(name), *map(str, folders)]))

    torch = importlib.util.find_spec("torch")
    beside_torch = (
        Path(torch.origin).parents[1].glob("nvidia/*/lib") if torch and torch.origin else []
    )
    extend("LD_LIBRARY_PATH", [KIT / "build/lib", *beside_torch, Path("/usr/local/cuda/lib64")])
    packages = next(KIT.glob("python3.*"))
    if packages.name != "python{}.{}".format(*sys.version_info):
        say(
            f"The kit's packages are for {packages.name}, so the steps that need "
            "diffusers may fail; make it again with KIT_PYTHON set.\n"
        )
    extend("PYTHONPATH", [packages])
    os.environ.update(PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def run(command: list[str], seconds: float, say: Callable[[str], None]) -> str:
    start = time.monotonic()
    with subprocess.Popen(
        command,
        cwd=KIT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:

        def stop() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        alarm = threading.Timer(seconds, stop)
        alarm.start()
        try:
            for line in process.stdout or []:
                say("    " + line.rstrip())
            process.wait()
        finally:
            alarm.cancel()
            stop()
    took = time.monotonic() - start
    if process.returncode == 0:
        return f"passed in {took:.0f} s"
    return (
        f"UNFINISHED after {took:.0f} s"
        if took >= seconds
        else f"FAILED with status {process.returncode}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=USUAL_MINUTES, help="for all the steps")
    parser.add_argument("--only", default="", help="the steps whose titles have this text")
    arguments = parser.parse_args()
    chosen = [step for step in steps() if arguments.only.lower() in step.title.lower()]
    if not chosen:
        parser.error(f"--only matches none of: {', '.join(step.title for step in steps())}")
    deadline = time.monotonic() + 60 * arguments.minutes
    stretch = arguments.minutes / USUAL_MINUTES * len(steps()) / len(chosen)
    outcomes = []
    with arguments.report.open("w") as report:

        def say(line: str) -> None:
            for stream in (report, sys.stdout):
                print(line, file=stream, flush=True)

        say(
            "# halotile under the simulator: its times mean nothing\n"
            if IS_REHEARSAL
            else "# halotile on a GPU\n"
        )
        set_environment(say)
        # Without one, the tests would pass by skipping.
        if not run([sys.executable, "-c", FIND_GPU], 60, say).startswith("passed"):
            say("\nNothing was run, since halotile can use no GPU here.")
            sys.exit(1)
        for step in chosen:
            say(f"## {step.title}\n")
            seconds = min(step.seconds * stretch, deadline - time.monotonic())
            if step.skipped_because:
                outcomes.append(f"skipped, since {step.skipped_because}")
            else:
                outcomes.append(
                    run(step.command, seconds, say)
                    if seconds > 1
                    else "UNFINISHED: no time was left"
                )
            say(f"\nOutcome: {outcomes[-1]}\n")
        say("## Summary\n")
        for step, outcome in zip(chosen, outcomes, strict=True):
            say(f"- {step.title}: {outcome}")
    sys.exit(any(outcome.startswith(("FAILED", "UNFINISHED")) for outcome in outcomes))


if __name__ == "__main__":
    main()
