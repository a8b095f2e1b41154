"""The C++ tests of the GPU backend, under the simulator. On a real GPU, ctest runs them."""

import os
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import mutants
import pytest
from simulator import BUILD, needs_programs, records, run

pytestmark = [needs_programs, pytest.mark.slow]

BACKEND = BUILD / "lib" / "libhalotile_cuda.so"
# Few multiprocessors make convolution choose its wide tiles, and many its narrow ones.
MACHINES = {"sm_80": {"arch": "sm_80", "sms": 2, "gpus": 2}, "sm_86": {"arch": "sm_86", "seed": 5}}
BRIEF = ("env", "HALOTILE_TEST_BRIEF=1")
TOO_LONG_FOR_EXACT = r"\.A3"  # 65,536 blocks, four times over

# Small cases that between them reach every barrier.
FOR_MUTANTS = r"\.TilesOf|^Tf32|^(GroupNorm|ChannelSums)\.Match(es)?Fp64/|OverLongRows"
FOR_MUTANTS += r"|^GpuGroup|^AdamW\.KeepsAnAverage"

# (the opcode's start, a pattern for "line in symbol", why it can go)
HARMLESS = [
    (
        "bar.sync",
        r"resident_forward_cuda.cu:122 .*(Forward128|FewKeys)",
        "if Q stays in shared memory, it lies over no keys",
    ),
    (
        "cp.async.wait",
        r"tile.cuh:86, from streamed",
        "this kernel starts no copy past its last step",
    ),
]


@cache
def cases():
    found = []
    for layer in ("runtime", "kernels", "comm"):
        program = BUILD / "bin" / f"{layer}_tests"
        listing = subprocess.check_output([program, "--gtest_list_tests"], text=True)
        for suite, tests in re.findall(r"^(\w+\.).*\n((?:  .*\n)+)", listing, re.MULTILINE):
            found += [(program, suite + name) for name in re.findall(r"\w+/cuda", tests)]
    return found


def command(case, prefix=BRIEF):
    return [*prefix, case[0], f"--gtest_filter={case[1]}", "--gtest_brief=1"]


def run_all(prefix, **machine):
    """Each case's launches, quickest first. All must pass, with no report."""

    def run_one(case):
        start = time.monotonic()
        own = machine | ({"exact": False} if re.search(TOO_LONG_FOR_EXACT, case[1]) else {})
        result, launches = records("coverage", *command(case, prefix), **own)
        return time.monotonic() - start, case, result, launches

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = sorted(pool.map(run_one, cases()), key=lambda each: each[0])
    failures = [r.stdout + r.stderr for _, _, r, _ in runs if r.returncode != 0 or r.stderr]
    assert not failures, "\n".join(failures)
    skipped = [case[1] for _, case, result, _ in runs if "[  SKIPPED ]" in result.stdout]
    print(f"{machine}: {len(runs) - len(skipped)} passed, {len(skipped)} skipped: {skipped}")
    return {case: launches for _, case, _, launches in runs}


@cache
def coverage(machine):
    return run_all(BRIEF, **MACHINES[machine])


@pytest.mark.parametrize("machine", MACHINES)
def test_passes(machine, capsys):
    with capsys.disabled():
        assert any(coverage(machine).values())


@pytest.mark.full
def test_passes_at_full_length_with_the_rounding_of_real_tensor_cores():
    assert any(run_all((), arch="sm_89", exact=True, seed=9).values())


def test_every_kernel_that_we_ship_is_run():
    shipped = {name.decode() for name in re.findall(rb"\.entry (\w+)\(", BACKEND.read_bytes())}
    ran = {
        launch["symbol"]
        for machine in MACHINES
        for launches in coverage(machine).values()
        for launch in launches
    }
    assert len(shipped) > 50
    assert not "\n".join(shipped - ran)


def test_a_band_equals_the_whole_with_the_rounding_of_real_tensor_cores():
    case = (
        BUILD / "bin" / "kernels_tests",
        "ConvBands.EqualTheWholeForVae*/cuda:*TilesOfEither*/cuda",
    )
    result = run(*command(case), exact=True, **MACHINES["sm_80"])
    assert (result.returncode, result.stderr) == (0, "") and "PASSED  ] 2 tests" in result.stdout


@cache
def all_mutants():
    """Of each barrier that any test reaches. An fp16 kernel is left to its bf16 twin."""
    by_case = coverage("sm_80")
    small = {
        case: launches for case, launches in by_case.items() if re.search(FOR_MUTANTS, case[1])
    }
    found = {(mutant.symbol, mutant.offset): mutant for mutant in mutants.find(by_case)}
    for mutant in found.values():
        del mutant.cases[2:]
    found |= {(mutant.symbol, mutant.offset): mutant for mutant in mutants.find(small)}
    return [mutant for mutant in found.values() if "Fp16" not in mutant.symbol]


def run_mutant(backend, case, seed):
    """libhalotile.so loads the backend that lies beside it."""
    beside = backend.with_name("libhalotile.so.0")
    if not beside.exists():
        beside.symlink_to(BUILD / "lib" / beside.name)
    search = f"LD_LIBRARY_PATH={BUILD / 'lib' / 'gpusim'}:{backend.parent}"
    return run(*command(case, (*BRIEF, search)), **MACHINES["sm_80"], seed=seed)


def reasons(mutant):
    place = f"{mutant.line} in {mutant.symbol}"
    return [
        each for each in HARMLESS if mutant.opcode.startswith(each[0]) and re.search(each[1], place)
    ]


def test_a_sample_of_deleted_barriers_is_caught():
    sample = random.Random(0).sample([each for each in all_mutants() if not reasons(each)], 12)
    assert not list(map(str, mutants.survivors(BACKEND, sample, run_mutant)))


@pytest.mark.full
def test_every_deleted_barrier_is_caught_or_explained():
    survivors = mutants.survivors(BACKEND, all_mutants(), run_mutant)
    print(f"{len(survivors)} of {len(all_mutants())} deletions survive")
    print(*survivors, sep="\n")
    assert all(map(reasons, survivors))
    assert {entry for mutant in survivors for entry in reasons(mutant)} == set(HARMLESS)
