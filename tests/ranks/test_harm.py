"""Dead and frozen ranks on each transport, with rank 0 and another as the victim; and a soak."""

import random

import jobs
import pytest
from harm import LIMIT, MISMATCHES, TEST_RANK, events, harm

pytestmark = pytest.mark.slow

each_transport = pytest.mark.parametrize("transport", jobs.TRANSPORTS)
each_victim = pytest.mark.parametrize("victim", [0, 1])


@each_transport
@each_victim
@pytest.mark.parametrize("about", MISMATCHES)
def test_m1_a_mismatch_says_what_differs_on_which_rank(transport, victim, about):
    harm(transport, about, victim)


@each_transport
@each_victim
@pytest.mark.parametrize("fault", ["kill", "stop", "idle", "leave"])
def test_m2_the_others_name_the_rank(transport, victim, fault):
    harm(transport, fault, victim)


@each_victim
def test_m2_a_forked_child_does_not_hide_a_death(victim):
    harm("shm", "kill_with_child", victim)


@each_victim
@pytest.mark.parametrize("transport", ["gloo", "nccl-hosts"])
def test_m2_a_partition_is_named(transport, victim):
    harm(transport, "partition", victim, microseconds=50_000)


@each_transport
@each_victim
def test_m2_a_rank_that_never_joins_is_named(transport, victim):
    with jobs.job(transport, 3, {"HALOTILE_JOIN_SECONDS": LIMIT}) as job:
        for rank in {0, 1, 2} - {victim}:
            job.start(rank, [TEST_RANK, 0, 1])
        job.wait()
        for rank in job.processes:
            blame = "rank 0 did not open" if victim == 0 else "rank 1 of 3 did not join"
            assert blame in events(job, rank)["refused"][1]


def test_m2_the_limit_holds_when_calls_to_rank_0_vanish():
    with jobs.job("gloo", 2, {"HALOTILE_JOIN_SECONDS": 3}) as job:
        job.network.cut_off(0)
        job.start(1, [TEST_RANK, 0, 1])
        job.wait(seconds=6.5)
        assert "timed out" in events(job, 1)["refused"][1]


@each_transport
def test_a_busy_rank_outlasts_both_limits_and_the_others_say_why(transport):
    limits = {f"HALOTILE_{name}_SECONDS": LIMIT for name in ("HEARTBEAT", "LATE")}
    with jobs.job(transport, 2, limits | {"HALOTILE_WARNING_SECONDS": 1}) as job:
        job.start_all([TEST_RANK, 0, 6, "busy", 0, 2, int(1.6e6 * LIMIT)]).passes()
        assert set(events(job, 1)) == {"joined", "warned", "left"}, job.report()
        assert "rank 0 of 2 is busy (precomputing embeddings)" in events(job, 1)["warned"][1]


def soak(seeds):
    delays = {}
    for seed in seeds:
        draw = random.Random(seed)
        transport = jobs.TRANSPORTS[seed % 3]
        fault = draw.choice(
            ["kill", "kill", "stop", "exit", "leave", "abort", "mismatch", "mismatch"]
        )
        fault = draw.choice(list(MISMATCHES)) if fault == "mismatch" else fault
        size = draw.randint(2, 4)
        point = {"call": draw.randrange(20), "microseconds": int(10 ** draw.uniform(0, 4))}
        print(seed, transport, fault, size, point)
        if transport == "gloo" and jobs.hosts.objection():
            transport = "gloo-loopback"
        if transport == "nccl" and not (jobs.HAS_GPU or jobs.GPUSIM.exists()):
            transport = "shm"
        if jobs.BUILD.name == "tsan":
            transport = "shm"
        delay = harm(transport, fault, draw.randrange(size), size, seed, **point)
        delays.setdefault(fault, []).append(delay)
    print(
        {fault: f"{len(each)}, heard of within {max(each):.2f} s" for fault, each in delays.items()}
    )


def test_a_short_soak():
    soak(range(300, 321))


@pytest.mark.full
def test_a_soak_of_300_faults():
    soak(range(300))
