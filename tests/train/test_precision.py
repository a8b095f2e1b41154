"""Mixed precision, on the CPU; test_cuda.py has it on a GPU."""

import pytest
from replays import (
    HALVES,
    errors_against_fp64,
    relative_error,
    save_random_pipeline,
)
from safetensors.torch import load_file
from support import TINY_MODEL, WEIGHTS, Workspace


@pytest.mark.parametrize("precision", HALVES)
def test_errs_less_than_twice_pytorchs_autocast(work, precision):
    for ours, theirs in errors_against_fp64(work, precision):
        assert 1e-4 < ours < 2 * theirs


def test_master_weights_keep_updates_that_bf16_would_lose(work, data):
    keys = {"lr": 1e-6, "lr_schedule": "constant", "warmup_steps": 0}
    start = save_random_pipeline(work.folder / "start", TINY_MODEL)
    name = "conv_in.weight"
    before = load_file(start / WEIGHTS.removeprefix("model/"))[name]
    full = Workspace(work.folder / "full", data).train(model=start, **keys)
    work.train(model=start, precision="bf16", **keys)
    ours, theirs = (load_file(each.out / WEIGHTS)[name] - before for each in (work, full))
    assert relative_error(ours, theirs) < 0.1


@pytest.mark.parametrize("precision", HALVES)
def test_ranks_and_a_restart_change_no_bit(work, data, precision):
    # In fp16 the scale falls, and then grows across the restart.
    keys = {"precision": precision, "loss_scale": 2**23, "loss_scale_interval": 3, "steps": 14}
    keys |= {"save_every": 1, "keep_checkpoints": 14}
    unbroken = Workspace(work.folder / "unbroken", data).train(**keys)
    work.train(ranks=3, **keys).train(ranks=2, resume=7, **keys)
    assert work.results() == unbroken.results()


def test_an_overflow_skips_the_step_and_halves_the_scale(work):
    work.train(
        precision="fp16",
        loss_scale=2**23,
        loss_scale_interval=3,
        steps=20,
        save_every=1,
        keep_checkpoints=20,
    )
    assert "step 1 changed nothing, since a gradient overflowed" in work.said
    scale, steady, grown = 2**23, 0, 0
    for line in work.metrics():
        assert line["loss_scale"] == scale
        steady = 0 if line["gradient_norm"] is None else steady + 1
        if line["step"] > 1:
            now, before = (
                (work.checkpoint(line["step"] - back) / "weights.safetensors").read_bytes()
                for back in (0, 1)
            )
            assert (now == before) == (steady == 0)
        if steady == 0:
            scale /= 2
        elif steady == 3:
            scale, steady, grown = 2 * scale, 0, grown + 1
    assert grown > 0


def test_the_first_update_after_overflows_has_adams_full_size(work):
    keys = {"lr_schedule": "constant", "warmup_steps": 0, "weight_decay": 0, "save_every": 1}
    work.train(precision="fp16", loss_scale=2**24, steps=12, keep_checkpoints=12, **keys)
    first = next(line["step"] for line in work.metrics() if line["gradient_norm"] is not None)
    after, before = (
        load_file(work.checkpoint(first - back) / "weights.safetensors")["conv_out.bias"]
        for back in (0, 1)
    )
    assert float((after - before).abs()) == pytest.approx(work.settings["lr"], rel=1e-3)


def test_precision_may_change_at_a_restart(work):
    work.train(steps=2).train(steps=4, precision="fp16", loss_scale=64)
    assert "precision from fp32 to fp16" in work.said
    work.train(steps=6, precision="tf32")
    assert "the CPU has no tf32" in work.said
    assert [line.get("loss_scale") for line in work.metrics()] == [None, None, 64, 64, None, None]
