"""Bundles the tests and benchmarks for a machine with a GPU, CUDA and PyTorch, but no network."""

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_MIB = 50
PROGRAMS = [
    "halotile",
    "kernel_bench",
    "kernels_tests",
    "runtime_tests",
    "comm_tests",
    "vae_tests",
    "abi_tests",
    "huge_tests",
    "test_rank",
]
SOURCES = ["bench/*.py", "bench/*.json", "bench/*.yaml", "examples/**/*.*", "tests/train/*.py"]
SOURCES += ["tests/gpusim/simulator.py", "docs/jobs/*.md", "pyproject.toml", "LICENSE"]
SOURCES += ["bindings/python/halotile/**/*.py", "tests/python/*.py", "tests/python/*.json"]
SOURCES += ["bindings/python/halotile_backend/*.py", "tests/ranks/*.py", "tests/vae/*.py"]
SOURCES += ["tests/gpusim/test_nccl.py", "tests/gpusim/examples/nccl.cu"]
PACKAGES = ("diffusers", "huggingface_hub", "safetensors", "PyYAML", "pytest")
# Any Linux has these, in the versions that its driver and PyTorch need.
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


def add_binaries(build: Path, kit: Path) -> None:
    for folder in ("bin", "lib", "gpusim/examples"):
        (kit / "build" / folder).mkdir(parents=True)
    for name in [
        "lib/libhalotile_cuda.so",
        "lib/librange_printer.so",
        "gpusim/examples/nccl",
        *(f"bin/{program}" for program in PROGRAMS),
    ]:
        shutil.copy(build / name, kit / "build" / name)
        needed = subprocess.check_output(["ldd", build / name], text=True)
        for library, path in re.findall(r"(\S+) => (/.*) \(", needed):
            if not SYSTEM_LIBRARIES.match(library):
                shutil.copy(path, kit / "build" / "lib" / library)

    (kit / "build/lib/libhalotile.so").symlink_to("libhalotile.so.1")


def add_sources(kit: Path) -> None:
    shutil.copy(ROOT / "scripts" / "run_gpu_kit.py", kit / "run.py")
    for pattern in SOURCES:
        for path in ROOT.glob(pattern):
            copy = kit / path.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)


def add_packages(kit: Path, python: str) -> None:
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = [line for line in lines if line.startswith(PACKAGES)]
    target = kit / f"python{python}"
    options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--python-version={python}"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--target", target, *pins], check=True
    )
    # PyTorch needs the NumPy that it came with, and nothing is downloaded.
    for pattern in ("numpy*", "hf_xet*", "bin"):
        for folder in target.glob(pattern):
            shutil.rmtree(folder)
    # diffusers imports these wherever it finds them, and that machine's may not suit our versions.
    hidden = "import sys\nsys.modules.update(transformers=None, peft=None, accelerate=None)\n"
    (target / "sitecustomize.py").write_text(hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--python", required=True, help="that machine's version, such as 3.12")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    if not (arguments.build / "lib" / "libhalotile_cuda.so").exists():
        sys.exit(f"{arguments.build} has no CUDA backend; build it where nvcc is on the PATH")
    out = arguments.out or arguments.build / "halotile-gpu-kit.tar.gz"
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch) / "halotile-gpu-kit"
        add_binaries(arguments.build, kit)
        add_sources(kit)
        add_packages(kit, arguments.python)
        with tarfile.open(out, "w:gz", compresslevel=6) as archive:
            archive.add(kit, kit.name)
    mib = out.stat().st_size / 2**20
    if mib >= MOST_MIB:
        sys.exit(f"{out} has {mib:.0f} MiB, but must stay under {MOST_MIB}")
    print(f"{out} has {mib:.0f} MiB. Unpack it there, and run: python3 {kit.name}/run.py")


if __name__ == "__main__":
    main()
