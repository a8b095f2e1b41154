"""Kernels that ran right on hardware draw no report; without any one barrier, they do."""

import itertools
import random
import re
from functools import cache

import mutants
import pytest
from simulator import FAULT, needs_programs, passes, program, records, run

pytestmark = needs_programs

NO_SUCH_CASE = 3
SMS = 2  # so that a persistent block takes many tiles
AMPERE = [
    "studies/sm80/attention_forward",
    "studies/sm80/attention_backward",
    "studies/sm80/conv_forward",
    "studies/norms/group_norm",
    "studies/norms/layer_norm",
    "studies/norms/depthwise",
    "vendor/cub",
    "vendor/cutlass_sm80",
]
HOPPER = [
    "studies/attention_sm90/forward",
    "studies/attention_sm90/backward",
    "studies/conv_sm90/forward",
    "studies/conv_sm90/wgrad",
]
SLOW_TO_BUILD = "vendor/cutlass_sm90"

SAME_REGISTERS = "the wgmma before it left these registers, which needs no fence"
WATCHDOG = "the loader outlives the other warps only to trap if they stall"
LAST_TILE = "it frees a stage in the block's last tile, which nothing fills again"
NARROW = r"forward.cuh:(218|219|221|222|232), .*forward.cuh:408"

# For each program: (the opcode's start, a pattern for its source line, why it can go).
HARMLESS = {
    "studies/sm80/attention_forward": [
        ("", "forward.cuh:14[12]$", "if Q stays in shared memory, the loop's own wait serves"),
        (
            "",
            "forward.cuh:(149|150)$",
            "with few keys the loop runs once, just after the first wait",
        ),
        ("bar.sync", "forward.cuh:163$", "one tile holds few keys, and none follows a whole one"),
        ("bar.sync", "forward.cuh:176$", "if Q stays in shared memory, it lies over no keys"),
        ("bar.warp", "attention.cuh:176, .*:179$", "the staging rows are not used again"),
    ],
    "studies/sm80/attention_backward": [
        ("bar.warp", "attention.cuh:176, .*:374$", "the staging rows are not used again"),
    ],
    "studies/attention_sm90/forward": [
        ("mbarrier.try_wait", "forward.cuh:114,|wide.cuh:69,", WATCHDOG),
        ("mbarrier.arrive", "forward.cuh:172,|wide.cuh:82, .*:124,", LAST_TILE),
        ("wgmma.fence", "wide.cuh:(92|104),", SAME_REGISTERS),
        ("wgmma", "wide.cuh:(79|81), .*:124,", LAST_TILE),
    ],
    "studies/attention_sm90/backward": [
        ("mbarrier.try_wait", "backward.cuh:122,", WATCHDOG),
        ("fence.proxy", "backward.cuh:1[56]6,", "either of the two lies between the two copies"),
        ("bar.warp", "backward.cuh:322,", "the lanes next wait for a barrier that lane 0 frees"),
        ("wgmma.fence", "backward.cuh:(207|304),", "an earlier fence follows these registers' use"),
    ],
    "studies/conv_sm90/forward": [
        ("wgmma.fence", "forward.cuh:206,", SAME_REGISTERS),
        ("", NARROW, LAST_TILE),
        ("cp.async.bulk.commit", "forward.cuh:383,", "the next box's commit takes this one in"),
    ],
    "vendor/cub": [
        ("membar", "single_pass_scan_operators.cuh", "it is a delay between two polls"),
    ],
    "vendor/cutlass_sm80": [
        ("cp.async", "mma_multistage.h:66[45],", "the copies past the last step are switched off"),
        ("bar.sync", "^mma_multistage.h:666,|^epilogue.h:494,", "these two follow one another"),
    ],
    SLOW_TO_BUILD: [
        ("fence.mbarrier_init", "pipeline.hpp:(323|813),", "a later pipeline's fence serves all"),
        ("mbarrier.arrive", "pipeline.hpp:1342,", "it wakes the loader of C, and there is no C"),
        ("mbarrier.try_wait", "pipeline.hpp:451,", "the wait for the last stage implies the rest"),
        ("wgmma.fence", "warpspecialized.hpp:541,", SAME_REGISTERS),
        (
            "bar.sync",
            "warpspecialized.hpp:910,",
            "the next tile's main loop comes before any reuse",
        ),
    ],
}


def run_case(path, case, seed):
    return run(path, case, sms=SMS, seed=seed)


@cache
def coverage(name):
    """Runs each case of a program, which must pass."""
    by_case = {}
    for case in itertools.count() if name.startswith("studies") else [0]:
        result, launches = records("coverage", program(name), case, sms=SMS)
        if result.returncode == NO_SUCH_CASE:
            break
        assert (result.returncode, result.stderr) == (0, ""), result.stdout
        by_case[case] = launches
    assert by_case
    return by_case


@cache
def mutants_of(name):
    found = mutants.find(coverage(name))
    if not name.endswith("backward"):
        return found
    # Backward runs forward too, whose own program tries it harder.
    forward = {mutant.symbol for mutant in mutants_of(name.replace("backward", "forward"))}
    return [mutant for mutant in found if mutant.symbol not in forward]


def reasons(name, mutant):
    return [
        entry
        for entry in HARMLESS.get(name, [])
        if mutant.opcode.startswith(entry[0]) and re.search(entry[1], mutant.line)
    ]


@pytest.mark.parametrize(
    "name", [*AMPERE, *HOPPER, pytest.param(SLOW_TO_BUILD, marks=pytest.mark.full)]
)
@pytest.mark.slow
def test_passes_and_a_sample_of_deletions_is_caught(name):
    needed = [mutant for mutant in mutants_of(name) if not reasons(name, mutant)]
    sample = random.Random(name).sample(needed, 8)
    assert not list(map(str, mutants.survivors(program(name), sample, run_case)))


@pytest.mark.full
@pytest.mark.parametrize("name", [*AMPERE, *HOPPER, SLOW_TO_BUILD])
def test_every_deletion_is_caught_or_explained(name):
    survivors = mutants.survivors(program(name), mutants_of(name), run_case)
    print(f"{name}: {len(survivors)} of {len(mutants_of(name))} deletions survive")
    assert not [str(mutant) for mutant in survivors if not reasons(name, mutant)]
    used = {entry for mutant in survivors for entry in reasons(name, mutant)}
    assert used == set(HARMLESS.get(name, []))


@pytest.mark.full
@pytest.mark.parametrize("name", [*AMPERE, *HOPPER, SLOW_TO_BUILD])
def test_passes_with_exact_rounding_in_another_order(name):
    arch = "sm_86" if name in AMPERE else "sm_90a"
    passes(program(name), sms=SMS, exact=True, seed=11, arch=arch)


@pytest.mark.slow
def test_deleting_both_of_two_proxy_fences_is_caught(tmp_path):
    """On an H100 this gave wrong gradients."""
    name = "studies/attention_sm90/backward"
    binary = program(name).read_bytes()
    for mutant in mutants_of(name):
        if mutant.opcode == "fence.proxy.async.global":
            binary = mutants.apply(binary, mutant)
    (tmp_path / "copy").write_bytes(binary)
    (tmp_path / "copy").chmod(0o755)
    result = run(tmp_path / "copy", sms=SMS)
    assert result.returncode == FAULT
    assert "missing proxy fence" in result.stderr
