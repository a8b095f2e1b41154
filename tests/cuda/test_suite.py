"""The C++ tests of the GPU backend, under the simulator. On a real GPU, ctest runs them."""

import os
import random
import re
import subprocess
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import mutants
import pytest
from simulator import BUILD, needs_programs, records, run

pytestmark = [needs_programs, pytest.mark.slow]

BACKEND = BUILD / "lib" / "libhalotile_cuda.so"
# Few multiprocessors make convolution choose its wide tiles, and many its narrow ones.
# They also give a persistent block many tiles.
MACHINES = {
    "sm_80": {"arch": "sm_80", "sms": 2, "gpus": 2},
    "sm_86": {"arch": "sm_86", "seed": 5},
    "sm_90a": {"arch": "sm_90a", "sms": 2, "seed": 7},
}
# The other suites take the same kernels on all three, so a brief run leaves them to the first two.
CHANGED_ON_HOPPER = r"/cuda_sm90|Tuning|Reports"
KERNEL_TESTS = BUILD / "bin" / "kernels_tests"
BRIEF = ("env", "HALOTILE_TEST_BRIEF=1")
TOO_LONG_FOR_EXACT = r"\.A3"  # 65,536 blocks, four times over

# Small cases that between them reach every barrier.
FOR_MUTANTS = r"\.TilesOf|^Tf32|^(GroupNorm|ChannelSums)\.Match(es)?Fp64/|OverLongRows"
FOR_MUTANTS += r"|^GpuGroup|^AdamW\.KeepsAnAverage"

# (the opcode's start, a pattern for "line in symbol", why it can go)
HARMLESS = {
    "sm_80": [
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
        (
            "bar.sync",
            r"linear_attention_cuda.cu:162 .*PassE3E",
            "with no sums to make, a thread next overwrites only what it alone has just read",
        ),
    ],
    "sm_90a": [
        ("mbarrier.try_wait", "pipeline.cuh:62,", "a loader outlives the others only to trap"),
        (
            "mbarrier.arrive",
            r" forward_sm90.cu:163,|wide_forward_sm90.cu:132,|correlation_sm90.cuh:199,",
            "it frees a stage in the block's last tile",
        ),
        ("wgmma.wait", "wide_forward_sm90.cu:132,", "it only lets that stage be freed"),
        ("fence.proxy", "backward_sm90.cu:1[45]5,", "either of the two lies between the copies"),
        (
            "wgmma.fence",
            "backward_sm90.cu:(305|110),|wide_forward_sm90.cu:127,",
            "no instruction has written its registers since the last fence",
        ),
    ],
}


@cache
def cases(pattern):
    found = []
    for layer in ("runtime", "kernels", "comm", "abi"):
        program = BUILD / "bin" / f"{layer}_tests"
        listing = subprocess.check_output([program, "--gtest_list_tests"], text=True)
        for suite, tests in re.findall(r"^(\w+\.).*\n((?:  .*\n)+)", listing, re.MULTILINE):
            found += [(program, suite + name) for name in re.findall(r"\w+/cuda\w*", tests)]
    return [case for case in found if re.search(pattern, case[1])]


def command(case, prefix=BRIEF):
    return [*prefix, case[0], f"--gtest_filter={case[1]}", "--gtest_brief=1"]


def run_all(prefix, pattern, **machine):
    """Each case's launches, quickest first. All must pass, with no report."""

    def run_one(case):
        start = time.monotonic()
        own = machine | (
            {"exact": False, "patience": 3600} if re.search(TOO_LONG_FOR_EXACT, case[1]) else {}
        )
        result, launches = records("coverage", *command(case, prefix), **own)
        return time.monotonic() - start, case, result, launches

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = sorted(pool.map(run_one, cases(pattern)), key=lambda each: each[0])
    failures = [r.stdout + r.stderr for _, _, r, _ in runs if r.returncode != 0 or r.stderr]
    assert not failures, "\n".join(failures)
    skipped = [case[1] for _, case, result, _ in runs if "[  SKIPPED ]" in result.stdout]
    print(f"{machine}: {len(runs) - len(skipped)} passed, {len(skipped)} skipped: {skipped}")
    return {case: launches for _, case, _, launches in runs}


@cache
def coverage(machine):
    return run_all(
        BRIEF, CHANGED_ON_HOPPER if machine == "sm_90a" else "/cuda$", **MACHINES[machine]
    )


@pytest.mark.parametrize("machine", MACHINES)
def test_passes(machine, capsys):
    with capsys.disabled():
        assert any(coverage(machine).values())


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "pattern"), [("sm_89", "/cuda$"), ("sm_90a", r"^(?!Attention\.A3.*/cuda$)")]
)
def test_passes_at_full_length_with_the_rounding_of_real_tensor_cores(arch, pattern):
    """By default, A3 takes the same kernels on both, and over ten minutes."""
    assert any(run_all((), pattern, arch=arch, exact=True, seed=9).values())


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


@pytest.mark.parametrize(
    ("machine", "tests"),
    [
        ("sm_80", "ConvBands.EqualTheWholeForVae*/cuda:*TilesOfEither*/cuda"),
        ("sm_90a", "ConvBands.EqualTheWholeForVae*/cuda_sm90:HopperAttention.Bands*"),
    ],
)
def test_a_band_equals_the_whole_with_the_rounding_of_real_tensor_cores(machine, tests):
    result = run(*command((KERNEL_TESTS, tests)), exact=True, **MACHINES[machine])
    assert (result.returncode, result.stderr) == (0, "") and "PASSED  ] 2 tests" in result.stdout


def test_the_real_cudnn_accepts_our_descriptors():
    (real,) = Path(sysconfig.get_path("purelib")).glob("nvidia/cudnn/lib/libcudnn.so.9")
    result = run(*command((KERNEL_TESTS, "Cudnn.*"), (*BRIEF, f"GPUSIM_REAL_CUDNN={real}")))
    assert (result.returncode, result.stderr) == (0, "") and "PASSED  ] 3 tests" in result.stdout


@cache
def all_mutants(machine):
    """Of each barrier that any test reaches. An fp16 kernel is left to its bf16 twin."""
    by_case = coverage(machine)
    if machine == "sm_90a":  # its unrolled loops repeat a few lines some thousand times
        small = {
            case: launches
            for case, launches in by_case.items()
            if re.match(r"Hopper\w+\.Tiles", case[1])
        }
        return mutants.by_source_line(
            each
            for each in mutants.find(small)
            if "_sm90" in each.symbol and "Fp16" not in each.symbol
        )
    small = {
        case: launches for case, launches in by_case.items() if re.search(FOR_MUTANTS, case[1])
    }
    found = {(mutant.symbol, mutant.offset): mutant for mutant in mutants.find(by_case)}
    for mutant in found.values():
        del mutant.cases[2:]
    found |= {(mutant.symbol, mutant.offset): mutant for mutant in mutants.find(small)}
    return [mutant for mutant in found.values() if "Fp16" not in mutant.symbol]


def run_mutant(machine, backend, case, seed):
    """libhalotile.so loads the backend that lies beside it."""
    beside = backend.with_name("libhalotile.so.1")
    if not beside.exists():
        beside.symlink_to(BUILD / "lib" / beside.name)
    search = f"LD_LIBRARY_PATH={BUILD / 'lib' / 'gpusim'}:{backend.parent}"
    return run(*command(case, (*BRIEF, search)), **MACHINES[machine] | {"seed": seed})


def reasons(machine, mutant):
    place = f"{mutant.line} in {mutant.symbol}"
    return [
        each
        for each in HARMLESS[machine]
        if mutant.opcode.startswith(each[0]) and re.search(each[1], place)
    ]


@pytest.mark.parametrize("machine", HARMLESS)
def test_a_sample_of_deleted_barriers_is_caught(machine):
    needed = [each for each in all_mutants(machine) if not reasons(machine, each)]
    sample = random.Random(0).sample(needed, 12)
    assert not list(map(str, mutants.survivors(BACKEND, sample, partial(run_mutant, machine))))


@pytest.mark.full
@pytest.mark.parametrize("machine", HARMLESS)
def test_every_deleted_barrier_is_caught_or_explained(machine):
    survivors = mutants.survivors(BACKEND, all_mutants(machine), partial(run_mutant, machine))
    print(f"{len(survivors)} of {len(all_mutants(machine))} deletions survive")
    print(*survivors, sep="\n")
    assert all(reasons(machine, mutant) for mutant in survivors)
    assert {entry for mutant in survivors for entry in reasons(machine, mutant)} == set(
        HARMLESS[machine]
    )
