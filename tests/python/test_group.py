"""ht.init() and its group, a process a rank."""

import logging
import os
import re
import signal
import sys
import time
from pathlib import Path

import group_cases
import hosts
import jobs
import pytest
import torch
from forks import free_port, run_ranks
from group_cases import DEVICE, exactly
from simulator import needs_programs

import halotile
import halotile.torch as ht

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU changes nothing here")


def ones(count, dtype=None):
    return torch.ones(count, dtype=dtype, device=DEVICE)


def run_cases():
    group = ht.init(device=DEVICE)
    for case in group_cases.ALL:
        case(group)
    return repr(group)


@pytest.mark.parametrize("size", [1, 2, 3, 4] if DEVICE == "cpu" else [3])
def test_results_and_gradients(size):
    assert run_ranks(size, run_cases)[-1].startswith(f"<rank {size - 1} of {size} on {DEVICE}")


@on_cpu
def test_results_and_gradients_on_three_hosts():
    jobs.require("gloo")
    with hosts.network(3) as network:
        assert "through gloo" in run_ranks(3, run_cases, network=network)[0]


@on_cpu
@needs_programs
@pytest.mark.slow
def test_results_and_gradients_on_simulated_gpus():
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "HALOTILE_TEST_DEVICE": "cpu"}
    with jobs.job("nccl", 2, variables, simulator=["--seed=3"]) as job:
        job.start_all([sys.executable, Path(__file__).with_name("under_simulator.py"), "group"])
        assert "group" in job.passes().said(1).splitlines()


def round_trip():
    group = ht.init(device=DEVICE)
    for length in (10, 3, 1, 0):
        ramp = torch.arange(1.0, length + 1, device=DEVICE)
        exactly(group.all_gather(group.reduce_scatter((group.rank + 1) * ramp)), 10 * ramp)
    whole = torch.arange(5, device=DEVICE)
    exactly(group.all_gather(whole.split([3, 0, 2, 0])[group.rank]), whole)
    data, spatial = group.mesh(spatial=2)
    mine = torch.tensor([group.rank], device=DEVICE)
    return data.all_gather(mine).tolist(), spatial.all_gather(mine).tolist()


def test_m3_uneven_shards_and_a_mesh():
    rows, columns = [[0, 1], [2, 3]], [[0, 2], [1, 3]]
    assert run_ranks(4, round_trip) == [(columns[rank % 2], rows[rank // 2]) for rank in range(4)]


def disagree():
    group = ht.init(device=DEVICE)
    with pytest.raises(halotile.RankMismatch) as first:
        group.all_reduce(ones(4094 if group.rank else 4096))
        group.barrier()
    with pytest.raises(halotile.RankMismatch):
        group.all_reduce(ones(1))
    assert "all_reduce (sum) of 409" in group.history()
    return str(first.value)


def test_m1_a_mismatch_names_the_rank_and_the_line():
    for message in run_ranks(3, disagree):
        assert "rank 0 called all_reduce (sum) of 4096 fp32" in message and "4094" in message
        assert " at test_group.py:" in message


def differ_in_shapes_and_then_in_gradients():
    group = ht.init(device=DEVICE)
    with pytest.raises(halotile.RankMismatch, match="in another dimension than 0"):
        group.all_gather(ones((1, 2, 3) if group.rank else (1, 3, 2)))
    shared = group.broadcast(ones(3).requires_grad_(group.rank == 0) * 2)
    with pytest.raises(RuntimeError, match="in the group 'gradients'"):
        if shared.requires_grad:
            shared.sum().backward()
        group.all_reduce(ones(3))
        group.barrier()


def test_m1_shapes_and_gradients_are_compared_too():
    run_ranks(2, differ_in_shapes_and_then_in_gradients)


def crash():
    group = ht.init(device=DEVICE)
    with pytest.raises(halotile.RankFailed) as failure:
        for step in range(10**9):
            if step == 3 and group.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            group.all_reduce(ones(100))
    return str(failure.value)


def test_m2_a_death_is_named():
    assert all("rank 1 of 3 died" in each for each in run_ranks(3, crash, victim=1)[::2])


def work_alone():
    warnings = []
    logging.getLogger("halotile").addFilter(lambda record: warnings.append(record.getMessage()))
    group = ht.init(late_seconds=1.5, warning_seconds=0.5)
    if group.rank == 0:
        with group.busy("precomputing embeddings"):
            time.sleep(2.5)
    group.barrier()
    return warnings


@on_cpu
def test_a_busy_rank_is_waited_for_and_the_others_say_why():
    assert "rank 0 of 2 is busy (precomputing embeddings)" in run_ranks(2, work_alone)[1][0]


@on_cpu
def test_an_exception_that_ends_a_rank_reaches_the_others():
    script = "import halotile.torch as ht; g = ht.init(); 1 / (1 - g.rank); g.barrier()"
    with jobs.job("shm", 2, {"PYTHONPATH": os.pathsep.join(sys.path)}) as job:
        assert job.start_all([sys.executable, "-c", script]).wait() == [1, 1]
        assert re.search("RankFailed: .*rank 1 of 2 gave up: ZeroDivisionError", job.said(0))


def meet_by_hand(address):
    rank = int(os.environ.pop("RANK"))
    del os.environ["WORLD_SIZE"]
    assert ht.init().size == 1
    ht.init().close()
    group = ht.init(rank=rank, size=2, address=address, token="ours")
    assert ht.init() is group
    if (child := os.fork()) == 0:  # as a data loader's worker
        with pytest.raises(halotile.InvalidArgument, match="forked"):
            group.barrier()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    return group.all_reduce(ones(1)).item()


@on_cpu
def test_ranks_meet_at_an_address_with_no_launcher():
    assert run_ranks(2, meet_by_hand, f"127.0.0.1:{free_port()}") == [2, 2]


def make_wrong_calls():
    group, x = ht.init(device=DEVICE), ones(4)
    for kind, pattern, call in [
        (ValueError, "op is 'avg', but must be one of", lambda: group.all_reduce(x, "avg")),
        (ValueError, "a mean needs floats", lambda: group.all_reduce(x.long(), "mean")),
        (ValueError, "overlap", lambda: group.all_reduce([x, x[1:]])),
        (ValueError, "dim is 1, but the tensor is", lambda: group.all_gather(x, 1)),
        (ValueError, "for each of 2 ranks", lambda: group.all_gather(x, sizes=[4])),
        (ValueError, "has 4 along dim 0", lambda: group.all_gather(x, sizes=[3, 3])),
        (ValueError, "must add up to 4", lambda: group.reduce_scatter(x, sizes=[3, 3])),
        (ValueError, "root is 2, but must be from 0 to 1", lambda: group.broadcast(x, 2)),
        (ValueError, "which is this one", lambda: group.send(x, group.rank)),
        (ValueError, "the widths are -1", lambda: group.halo_exchange(x, 0, -1)),
        (ValueError, "leaves out the caller", lambda: group.subset([1 - group.rank])),
        (ValueError, "must divide the 2 ranks", lambda: group.mesh(3)),
        (ValueError, "is already <rank", lambda: ht.init(exact=False)),
        (TypeError, "a float is given", lambda: group.all_reduce(1.0)),
        (NotImplementedError, "complex64", lambda: group.all_reduce(x.cfloat())),
        (NotImplementedError, "sparse", lambda: group.all_reduce(x.to_sparse())),
    ]:
        with pytest.raises(kind, match=pattern):
            call()
    with pytest.raises(NotImplementedError, match="a max over ranks has no gradient"):
        group.all_reduce(ones(1).requires_grad_() * 1, "max").backward()
    saved = ones(1).requires_grad_().exp()
    group.all_reduce(saved.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()
    exactly(group.all_reduce(x), 2 * ones(4))
    group.close()
    with pytest.raises(ValueError, match="the group is closed"):
        group.barrier()


def test_wrong_calls_say_what_is_wrong_and_leave_the_group_working():
    run_ranks(2, make_wrong_calls)
