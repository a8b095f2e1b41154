"""The C++ tests of collectives and sharded ops, a process a rank, through each transport."""

import re
import sys

import jobs
import pytest
from harm import TEST_RANK, events
from support import BUILD, ROOT

pytestmark = pytest.mark.slow

COMM_TESTS = BUILD / "bin" / "comm_tests"
# All that need nothing of the ranks but their group, and leave it working.
PORTABLE = "Ranks/*:Sums.*:UnevenParts.*:Messages.*:Subsets.*:Halo.Refuses*"
LARGE = ":LargeCollectives.Pass*"


def run(transport, size, tests, variables=(), **options):
    with jobs.job(transport, size, variables, **options) as job:
        job.start_all([COMM_TESTS, f"--gtest_filter={tests}", "--gtest_brief=1"]).passes(900)
        assert int(re.search(r"PASSED  \] (\d+)", job.said(0))[1]) > 0
        return job.said(0)


@pytest.mark.parametrize(
    ("transport", "host_of"), [("gloo", [0, 1, 0, 2]), ("gloo-loopback", None)]
)
def test_m3_and_all_results_through_gloo(transport, host_of):
    brief = {} if host_of else {"HALOTILE_TEST_BRIEF": 1}
    assert "transports: gloo \n" in run(transport, 4, PORTABLE + LARGE, brief, host_of=host_of)


def test_ranks_that_meet_at_an_address_on_one_host_share_memory():
    assert "transports: shm \n" in run("shm", 3, "Sums.*", host_of=[0, 0, 0])


@pytest.mark.parametrize("own", ["127.0.1.1 first\n", "::1 first\n{} first\n"])
def test_rank_0_may_know_its_name_by_other_numbers(own, tmp_path):
    with jobs.job("gloo", 2, {"HALOTILE_ADDRESS": "first:29600"}) as job:
        for rank, names in enumerate([own, "{} first\n"]):
            taught = job.network.teach(rank, names.format(job.network.address(0)), tmp_path)
            job.start(rank, [*taught, TEST_RANK, 0, 3])
        assert set(events(job.passes(), 1)) == {"joined", "left"}, job.report()


def test_m3_and_all_results_through_nccl():
    """Only a group of all four takes NCCL's own collectives."""
    said = run("nccl", 4, PORTABLE + "-*/1", {"HALOTILE_TEST_BRIEF": 1}, simulator=["--seed=3"])
    assert "transports: shm nccl" in said


@pytest.mark.full
@pytest.mark.parametrize("seed", [0, 1])
def test_all_results_through_nccl_at_full_length(seed):
    run("nccl", 4, PORTABLE + LARGE, simulator=[f"--seed={seed}", "--exact"])


@pytest.mark.parametrize("transport", ["gloo-loopback", "nccl"])
def test_shards_and_their_agenda(transport):
    tests = "ShardForms.Units*:Agenda.*"
    run(transport, 3, tests, {"HALOTILE_TEST_BRIEF": 1}, simulator=["--seed=2"])


def test_ranks_may_share_a_gpu():
    run("nccl", 3, "Sums.*", {"LOCAL_RANK": 0})
    with jobs.job("nccl", 2, {"LOCAL_RANK": 0}) as job:
        job.start_all([TEST_RANK, 0, 10**9])
        job.wait_until(lambda: "2 ranks share fewer GPUs" in job.said(0))


@pytest.mark.parametrize("transport", ["gloo-loopback", "nccl"])
def test_a_batch_of_messages_never_hangs(transport):
    run(transport, 3, "Batches.*")


def test_a_low_limit_on_open_files_is_raised():
    with jobs.job("gloo-loopback", 8) as job:
        job.start_all(["prlimit", "--nofile=16:", TEST_RANK, 0, 3]).passes()
        assert set(events(job, 0)) == {"joined", "left"}


def test_nccl_adds_in_its_own_order_only_when_asked():
    tests = "--gtest_filter=Inexact.*"
    with jobs.job("nccl", 3, {"HALOTILE_TEST_INEXACT": 1}) as job:
        assert "PASSED  ] 1 test" in job.start_all([COMM_TESTS, tests]).passes().said(0)


def test_a_blocking_nccl_is_refused_on_all_ranks():
    with jobs.job("nccl", 2) as job:
        job.start(0, [TEST_RANK, 0, 1])
        job.start(1, [TEST_RANK, 0, 1], NCCL_COMM_BLOCKING=1)
        job.wait()
        assert "rank 1 of 2 gave up: NCCL_COMM_BLOCKING is 1" in job.said(0)


CONTEXTS = """
import ctypes, os, halotile
from halotile._membership import Job, library
rank, flags, is_active = int(os.environ["RANK"]), ctypes.c_uint(), ctypes.c_int()
job = Job(rank=rank, size=2, name=os.environ["HALOTILE_TOKEN"], device=(2, rank))
stream = halotile.Stream(rank)
assert library.ht_barrier(job.handle(job.everyone), stream.handle) == 0
stream.sync()
job.leave()
for gpu in (0, 1):
    ask = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    assert ask(gpu, ctypes.byref(flags), ctypes.byref(is_active)) == 0
    assert is_active.value == (gpu == rank)
"""


@pytest.mark.skipif(jobs.HAS_GPU or BUILD.name == "asan", reason="it needs two simulated GPUs")
def test_a_rank_makes_no_context_on_another_card():
    library = {"HALOTILE_LIBRARY": BUILD / "lib/libhalotile.so"}
    with jobs.job("nccl", 2, library | {"PYTHONPATH": ROOT / "bindings/python"}) as job:
        job.start_all([sys.executable, "-c", CONTEXTS]).passes()
