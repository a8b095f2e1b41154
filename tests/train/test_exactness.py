"""Ranks, threads, stream order and restarts change no bit."""

import os
import random
import signal
import time

import pytest
from support import DEMO, WEIGHTS, Workspace, halotile


@pytest.mark.parametrize(("ranks", "threads"), [(1, 3), (2, 1), (2, 2), (3, 1), (3, 2), (7, 1)])
def test_any_ranks_and_threads_write_the_same_bytes(work, unbroken, ranks, threads):
    assert work.train(ranks=ranks, threads=threads).results() == unbroken.results()


@pytest.mark.parametrize("sharding", ["gradients", "none"])
def test_any_sharding_writes_the_same_bytes(work, unbroken, sharding):
    work.train(ranks=3, sharding=sharding, env={"HALOTILE_SHUFFLE_SEED": "5"})
    assert work.results() == unbroken.results()


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_any_legal_stream_order_writes_the_same_bytes(work, unbroken, seed):
    work.train(ranks=1 + seed % 3, env={"HALOTILE_SHUFFLE_SEED": str(seed)})
    assert work.results() == unbroken.results()


def test_the_comparison_notices_a_change_in_the_last_bits(work, unbroken):
    work.train(microbatch=3)
    assert (work.out / WEIGHTS).read_bytes() != (unbroken.out / WEIGHTS).read_bytes()
    for ours, theirs in zip(work.metrics(), unbroken.metrics(), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
        assert ours["gradient_norm"] == pytest.approx(theirs["gradient_norm"], rel=1e-3)


def test_the_portable_kernels_agree_to_rounding(work, unbroken):
    work.train(env={"HALOTILE_CPU_ISA": "portable"})
    assert "portable" in work.said
    assert work.metrics()[-1]["loss"] == pytest.approx(unbroken.metrics()[-1]["loss"], rel=1e-4)


@pytest.mark.slow
def test_the_demo_writes_the_same_weights_on_1_2_and_3_ranks(tmp_path):
    weights = set()
    for ranks, threads in [(1, 1), (1, 2), (2, 1), (3, 1), (3, 3)]:
        out = tmp_path / f"{ranks}x{threads}"
        keys = [f"out={out}", "device=cpu", f"ranks={ranks}", f"threads={threads}"]
        halotile("train", DEMO, *keys, "steps=4", "sample_rows=0", "eval_samples=0")
        weights.add((out / WEIGHTS).read_bytes())
    assert len(weights) == 1


@pytest.mark.parametrize("kills", [5, pytest.param(60, marks=pytest.mark.full)])
def test_s5_s6_a_run_killed_at_random_and_resumed_on_other_ranks_is_unchanged(work, data, kills):
    # Saving at every step puts many of the kills inside a save.
    keys = {"steps": 6 * kills + 20, "save_every": 1, "batch": 5}
    chance = random.Random(kills)
    for kill in range(kills):
        process = work.start(work.lines_logged() + 2, ranks=1 + kill % 3, **keys)
        time.sleep(chance.uniform(0, 0.02))
        if kill % 2:
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        assert "damaged" not in process.stderr.read()
    work.train(ranks=2, **keys | {"save_every": 0})
    assert "resuming from step" in work.said

    unbroken = Workspace(work.folder / "unbroken", data).train(**keys | {"save_every": 0})
    assert work.results() == unbroken.results()
    assert not list(work.out.rglob("*.partial"))


def test_sampling_gives_the_runs_grid_on_any_ranks(unbroken, tmp_path):
    for ranks in (1, 4):
        out = tmp_path / f"{ranks}.png"
        options = ["--rows", 2, "--steps", 3, "--ranks", ranks, "--device", "cpu"]
        halotile("sample", unbroken.out, "-o", out, *options)
        assert out.read_bytes() == (unbroken.out / "samples/step-000008.png").read_bytes()
    halotile("sample", unbroken.out / "model", "-o", out, "--rows", 2, "--steps", 3, "--seed", 1)
    assert out.read_bytes() != (tmp_path / "1.png").read_bytes()
