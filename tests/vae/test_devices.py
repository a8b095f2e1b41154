"""The VAE on each transport, and its GPU paths under the simulator."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
from simulator import BUILD, GPUSIM, needs_programs
from support import ROOT

pytestmark = pytest.mark.slow

VAE_TESTS = BUILD / "bin" / "vae_tests"
BRIEF = {"HALOTILE_TEST_BRIEF": "1"}
PACKAGE = {
    "PYTHONPATH": os.pathsep.join(sys.path),
    "HALOTILE_LIBRARY": str(BUILD / "lib" / "libhalotile.so"),
}


def simulate(options, command, variables):
    done = subprocess.run(
        [GPUSIM, *options, *command],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@needs_programs
@pytest.mark.parametrize(
    ("arch", "tests", "count"),
    [
        ("sm_86", "*/cuda", 5),
        ("sm_90a", "*.SpillOr*/cuda_sm90", 1),
        pytest.param("sm_90a", "*/cuda*", 7, marks=pytest.mark.full),
    ],
)
def test_schedules_on_one_simulated_card(arch, tests, count):
    command = [VAE_TESTS, f"--gtest_filter={tests}", "--gtest_brief=1"]
    said = simulate([f"--arch={arch}", "--seed=3"], command, BRIEF).stdout
    assert f"PASSED  ] {count} test" in said


@pytest.mark.parametrize(
    "variables", [BRIEF, pytest.param({}, marks=pytest.mark.full)], ids=["brief", "whole"]
)
def test_up_to_four_ranks_through_nccl(variables):
    with jobs.job("nccl", 4, variables, simulator=["--seed=5"]) as job:
        job.start_all([VAE_TESTS, "--gtest_filter=VaeRanks.*", "--gtest_brief=1"]).passes(3000)
        assert "PASSED  ] 4 tests" in job.said(0)


def test_up_to_four_hosts_through_gloo():
    with jobs.job("gloo", 4, BRIEF) as job:
        job.start_all([VAE_TESTS, "--gtest_filter=VaeRanks.*", "--gtest_brief=1"]).passes()
        assert "PASSED  ] 4 tests" in job.said(0)


@needs_programs
@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (1, ["kl_vae:3:shallow"]),
        pytest.param(
            1, ["kl_vae:4:tiny", "dc_ae:4:tiny", "wan_vae:3:tiny"], marks=pytest.mark.full
        ),
        pytest.param(
            2,
            ["kl_vae:12:shallow", "dc_ae:12:shallow", "wan_vae:12:shallow"],
            marks=pytest.mark.full,
        ),
    ],
)
def test_ht_tile_matches_diffusers_on_simulated_cards(ranks, names):
    with jobs.job(
        "nccl", ranks, PACKAGE | {"HALOTILE_TEST_DEVICE": "cpu"}, simulator=["--seed=3"]
    ) as job:
        job.start_all([sys.executable, ROOT / "tests/python/under_simulator.py", *names])
        assert set(names) <= set(job.passes(3000).said(0).splitlines())


@needs_programs
@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
@pytest.mark.parametrize(
    ("name", "shape"), [("kl_vae", [1, 4, 1024, 1024]), ("wan_vae", [1, 16, 21, 90, 160])]
)
def test_8192_pixels_and_81_frames_of_720p_fit_a_24_gb_card(name, shape, arch):
    card = 24 * 10**9
    command = [
        sys.executable,
        Path(__file__).parents[2] / "bench/dry_decode.py",
        name,
        str(shape),
        "20",
        "64",
    ]
    done = simulate(["--dry", f"--arch={arch}", f"--memory={card}"], command, PACKAGE)
    planned, peak = json.loads(done.stdout), int(re.search(r"held at most (\d+)", done.stderr)[1])
    print(name, planned, "peak:", peak)
    assert planned["memory_bytes"] < peak <= card
    assert planned["spill_bytes"] <= 64 * 2**30
