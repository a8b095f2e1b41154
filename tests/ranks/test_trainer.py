"""The trainer on several hosts and several GPUs."""

import jobs
import pytest
from gpu_runs import workspace
from support import PROGRAM, Workspace, write_pictures

pytestmark = pytest.mark.slow


@pytest.fixture
def data(tmp_path):
    return write_pictures(tmp_path / "data")


def launch(job, work, **keys):
    return job.start_all([PROGRAM, *work.arguments(keys)])


def test_two_hosts_give_the_bytes_of_one_and_resume(tmp_path, data):
    alone, shared = Workspace(tmp_path / "one", data).train(), Workspace(tmp_path / "two", data)
    with jobs.job("gloo", 2) as job:
        launch(job, shared).passes()
        assert "2 ranks" in job.said(0) and job.said(1) == ""
    assert shared.results() == alone.results()
    with jobs.job("gloo", 3, host_of=[0, 1, 1]) as job:
        assert "resuming from step 6" in launch(job, shared, resume=6).passes().said(0)
    assert shared.results() == alone.results()


@pytest.mark.parametrize(
    ("keys", "variables", "message"),
    [
        ({"lr": 0.5}, {}, "rank 1 has 'lr=0.5', but rank 0 has 'lr=0.002'"),
        ({}, {"HALOTILE_CPU_ISA": "portable"}, "rank 1 has 'kind of device=portable code"),
        ({"out": "elsewhere"}, {}, "(out must be a shared folder)=0', but rank 0 has"),
    ],
)
def test_ranks_that_would_differ_are_refused_before_a_step(
    tmp_path, data, keys, variables, message
):
    work = Workspace(tmp_path, data)
    work.configure(lr_schedule="constant")
    work.train(steps=2)
    keys = {key: tmp_path / value if key == "out" else value for key, value in keys.items()}
    with jobs.job("shm", 2) as job:
        job.start(0, [PROGRAM, *work.arguments({})])
        job.start(1, [PROGRAM, *work.arguments(keys)], **variables)
        assert job.wait() == [1, 1]
        assert message in job.said(0) and message in job.said(1)
    assert work.lines_logged() == 2


def test_a_host_that_is_cut_off_is_named(tmp_path, data):
    work = Workspace(tmp_path, data)
    with jobs.job("gloo", 2, {"HALOTILE_HEARTBEAT_SECONDS": 1.5}) as job:
        launch(job, work, steps=10**6, save_every=0).wait_until(lambda: work.lines_logged() > 1)
        job.network.cut_off(1)
        assert job.wait() == [1, 1]
        assert "rank 1 of 2 is frozen or unreachable" in job.said(0) and " at step " in job.said(0)


@pytest.mark.parametrize(
    "strategies", [["all"], pytest.param(["gradients", "none"], marks=pytest.mark.full)]
)
def test_two_gpus_give_the_bytes_of_one(tmp_path, data, strategies):
    jobs.require("nccl")
    keys = {"steps": 2, "precision": "bf16"}
    one = workspace(tmp_path / "one", data, **keys).train()
    for sharding in strategies:
        two = workspace(tmp_path / sharding, data, "--gpus=2", "--seed=4", **keys)
        assert "2 ranks, from cuda:0" in two.train(ranks=2, sharding=sharding).said
        assert two.results() == one.results()
