#!/usr/bin/env python3
"""Delete each wait between streams in comm/ and vae/, one at a time, and require a test to notice.

Works on a copy of the tracked files, so the checkout is never changed.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARDS = ("buffer_pool.hpp", "gathering.cpp", "norm.cpp", "reducing.cpp", "shards.cpp")
SOURCES: tuple[str, ...] = (*(f"comm/shards/{name}" for name in SHARDS), "comm/job.cpp")
SOURCES += ("vae/run/spill.cpp", "vae/run/tape.cpp")
WAIT = re.compile(r"\b(\w+\.|side_->|(?<!void )Spill::)wait\([^;]*\);")
TESTS = {"comm": "Order.*:ShardOrder.*:Training.*:ShardForms.*:Agenda.*", "vae": "VaeSpilling.*"}


def copy_tracked_files(tree: Path) -> None:
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in filter(None, listing.split("\0")):
        if (ROOT / name).is_file():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tree / name)


def build_step(tree: Path, *command: str) -> None:
    """Run a command that must succeed: a mutant that does not compile proves nothing."""
    result = subprocess.run(command, cwd=tree, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")


def first_failure(tree: Path, layer: str) -> str | None:
    """Return the name of the first test that fails, crashes or trips its hang alarm."""
    command = [
        f"{tree}/build/bin/{layer}_tests",
        f"--gtest_filter={TESTS[layer]}",
        "--gtest_fail_fast",
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    started: list[str] = re.findall(r"^\[ RUN +\] (\S+)", result.stdout, re.MULTILINE)
    if not started:
        sys.exit(f"no test ran:\n{result.stdout}{result.stderr}")
    if result.returncode == 0:
        return None
    failed = re.search(r"^\[ +FAILED +\] (\S+)", result.stdout, re.MULTILINE)
    return failed[1] if failed else started[-1]


def count_survivors(tree: Path, source: str) -> int:
    original = (tree / source).read_text()
    waits = list(WAIT.finditer(original))
    if not waits:
        sys.exit(f"{source} has no waits; update SOURCES")
    survivors = 0
    for wait in waits:
        (tree / source).write_text(original[: wait.start()] + "void();" + original[wait.end() :])
        build_step(tree, "ninja", "-C", "build", "halotile")
        failure = first_failure(tree, source.partition("/")[0])
        survivors += failure is None
        line = original.count("\n", 0, wait.start()) + 1
        verdict = f"caught by {failure}" if failure else "SURVIVED"
        print(f"{source}:{line}: {wait[0]} {verdict}", flush=True)
    (tree / source).write_text(original)
    return survivors


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="halotile-mutation-") as folder:
        tree = Path(folder)
        copy_tracked_files(tree)
        build_step(tree, "cmake", "-B", "build", "-G", "Ninja", "-DHALOTILE_TESTS=ON")
        build_step(tree, "ninja", "-C", "build", "comm_tests", "vae_tests")
        for layer in TESTS:
            if failure := first_failure(tree, layer):
                sys.exit(f"{failure} fails with every wait in place")
        survivors = sum(count_survivors(tree, source) for source in SOURCES)
    print(f"{survivors} deletions survived")
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main())
