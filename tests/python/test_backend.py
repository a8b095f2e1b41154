"""The torch.distributed backend "halotile"."""

import copy
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import hosts
import jobs
import pytest
import torch
import torch.distributed as dist
from forks import run_ranks
from group_cases import DEVICE, draw, exactly
from support import PATIENCE
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import halotile
import halotile.torch as ht

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU changes nothing here")


def start(**options):
    dist.init_process_group("halotile", **options)
    return dist.get_rank(), dist.get_world_size()


def use_every_call():
    rank, size = start()
    everyones = draw(size, size, 2)
    mine, total = everyones[rank], sum(everyones)

    def after(call, tensor, *arguments, **options):
        if work := call(tensor, *arguments, **options):
            work.wait()
        return tensor

    for async_op in (False, True):
        exactly(after(dist.all_reduce, mine.clone(), async_op=async_op), total)
        exactly(after(dist.broadcast, mine.clone(), 1, async_op=async_op), everyones[1])
        gathered = after(dist.all_gather_into_tensor, draw(size * size, 2), mine, async_op=async_op)
        exactly(gathered, everyones.flatten(0, 1))
        exactly(
            after(dist.reduce_scatter_tensor, draw(1, 2), mine, async_op=async_op)[0], total[rank]
        )
        swapped = after(dist.all_to_all_single, draw(size, 2), mine, async_op=async_op)
        exactly(swapped, everyones[:, rank])
    assert_close(after(dist.all_reduce, mine.clone(), dist.ReduceOp.AVG), total / size)
    exactly(after(dist.reduce, mine.clone(), 2), total if rank == 2 else mine)
    exactly(after(dist.all_gather, list(draw(size, size, 2)), mine), list(everyones))
    exactly(after(dist.reduce_scatter, draw(2), list(mine)), total[rank])
    exactly(after(dist.all_to_all, list(draw(size, 2)), list(mine)), list(everyones[:, rank]))
    exactly(after(dist.scatter, draw(2), list(mine) if rank == 1 else None, 1), everyones[1, rank])
    places = list(draw(size, size, 2))
    dist.gather(mine, places if rank == 0 else None)
    assert rank != 0 or torch.equal(torch.stack(places), everyones)
    assert after(dist.all_gather_object, [None] * size, "x" * rank) == ["", "x", "xx"]
    assert after(dist.broadcast_object_list, [rank], 2) == [2]

    arrived = draw(size, 2)
    ring = [
        dist.P2POp(dist.isend, mine, (rank + 1) % size),
        dist.P2POp(dist.irecv, arrived, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    exactly(arrived, everyones[rank - 1])
    if rank == 0:  # the other side takes them one by one
        for work in [dist.isend(mine[:count], 1) for count in (1, 2)]:
            work.wait()
    if rank == 1:
        for count in (1, 2):
            exactly(after(lambda x: dist.irecv(x, 0), draw(count, 2)), everyones[0, :count])
    scaled = after(dist.all_reduce, mine.clone(), dist._make_nccl_premul_sum(0.5))
    exactly(scaled, total / 2)
    pair = dist.new_group([0, 2])
    if rank != 1:
        exactly(after(dist.all_reduce, mine.clone(), group=pair), everyones[0] + everyones[2])
        dist.send(mine, 0) if rank == 2 else dist.recv(arrived, 2)
        exactly(arrived, everyones[1 if rank == 2 else 2])
    exactly(ht.init().all_reduce(mine.clone()), total)  # the same job
    dist.barrier()
    through = repr(ht.init())
    dist.destroy_process_group()
    return through


def test_every_call():
    assert "through shm" in run_ranks(3, use_every_call)[0]


@on_cpu
def test_every_call_on_three_hosts():
    jobs.require("gloo")
    with hosts.network(3) as network:
        assert "through gloo" in run_ranks(3, use_every_call, network=network)[0]


def fail_and_start_again():
    for _ in range(2):
        rank, size = start()
        count = torch.ones(1, device=DEVICE)
        dist.all_reduce(count, async_op=True).wait()
        assert count == size
        # Groups of the same ranks, in crossed order.
        groups = [None, dist.new_group()]
        with pytest.raises(halotile.RankMismatch, match=f"in the group '{groups[1].group_name}'"):
            dist.all_reduce(count, group=groups[rank], async_op=True).wait()
            dist.barrier()
        dist.destroy_process_group()


def test_groups_never_mix_and_a_failed_job_may_start_again():
    run_ranks(2, fail_and_start_again)


def wait_in_a_patient_group():
    rank, _ = start(timeout=timedelta(seconds=1))
    patient = dist.new_group(timeout=timedelta(hours=1))
    time.sleep(2 * rank)
    dist.barrier(patient)


def test_a_group_has_its_own_timeout():
    run_ranks(2, wait_in_a_patient_group, variables={"HALOTILE_JOIN_SECONDS": PATIENCE})


def wait_in_a_callback():
    start()
    count = torch.ones(1, device=DEVICE)

    def double(_=None):
        return dist.all_reduce(count, async_op=True).get_future()

    double().then(lambda _: double().wait()).wait()
    return count.item()


def test_a_callback_may_wait_for_another_collective():
    assert run_ranks(2, wait_in_a_callback) == [4, 4]


def drop_outputs():
    start()
    for async_op in (False, True):
        output = draw(2)
        memory = StorageWeakRef(output.untyped_storage())
        if work := dist.all_gather_into_tensor(output, draw(1), async_op=async_op):
            work.wait()
        del output, work
        dist.barrier()
        assert memory.expired()


def test_it_lets_go_of_outputs():
    run_ranks(2, drop_outputs)


def wrap(model, wrapper):
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shape, names = ((2, 2), ("copy", "shard")) if wrapper == "hsdp" else ((3,), None)
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=names)
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh)
    return model


def train(wrapper):
    rank, size = start()
    alone = nn.Sequential(nn.Linear(5, 31), nn.LayerNorm(31), nn.Linear(31, 2)).to(DEVICE)
    batches = draw(3, size, 4, 5)
    shared = wrap(copy.deepcopy(alone), wrapper)
    if wrapper == "fsdp2":
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

        alone[2].reset_parameters()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(shared, alone.state_dict() if rank == 0 else {}, options=options)
    for model, inputs in ((alone, batches), (shared, batches[:, rank])):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in inputs:
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    found = [each if wrapper == "ddp" else each.full_tensor() for each in shared.parameters()]
    assert_close(found, list(alone.parameters()))
    dist.destroy_process_group()


@pytest.mark.parametrize(("wrapper", "size"), [("ddp", 3), ("fsdp2", 3), ("hsdp", 4)])
def test_ddp_and_fsdp2_train_as_one_process_does(wrapper, size):
    run_ranks(size, train, wrapper)


def suffer(fault, victim):
    rank, _ = start(timeout=timedelta(seconds=2 if fault == "idle" else PATIENCE))
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(DEVICE))
    loss, is_odd = model(draw(2)).sum(), rank == victim
    dtype = torch.float16 if is_odd and fault == "dtype" else torch.bfloat16
    op = dist.ReduceOp.MAX if is_odd and fault == "reduction" else dist.ReduceOp.SUM
    if is_odd and fault in ("kill", "stop"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    if is_odd and fault == "idle":
        time.sleep(PATIENCE)
    # From inside backward, PyTorch passes on only the text.
    with pytest.raises((halotile.Error, RuntimeError)) as failure:
        loss.backward()
        dist.all_reduce(torch.ones(1, dtype=dtype, device=DEVICE), op)
        dist.barrier()
    dist.destroy_process_group()
    return str(failure.value)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("fault", "blame"),
    [
        ("kill", "of 3 died"),
        ("stop", "of 3 is frozen or unreachable"),
        ("idle", "of 3 is alive but late"),
        ("dtype", "called all_reduce (sum) of 1 fp16"),
        ("reduction", "called all_reduce (max)"),
    ],
)
def test_a_ddp_script_names_the_culprit(fault, blame, victim):
    limits = {"HALOTILE_JOIN_SECONDS": PATIENCE}
    limits |= {"HALOTILE_HEARTBEAT_SECONDS": 1.5} if fault == "stop" else {}
    messages = run_ranks(3, suffer, fault, victim, victim=victim, variables=limits)
    del messages[victim]
    assert all(f"rank {victim} {blame}" in each for each in messages), messages


SCRIPT = """
import torch, torch.distributed as dist, halotile.torch as ht
dist.init_process_group("halotile")
x = torch.ones(1)
dist.all_reduce(x)
dist.destroy_process_group()
print(f"{ht.init().all_reduce(x).item()};", end="")
"""


@on_cpu
@pytest.mark.slow
def test_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    said = subprocess.check_output(
        [*launcher, "--local-addr=127.0.0.1", tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
        timeout=PATIENCE,
    )
    assert said == "4.0;4.0;"
