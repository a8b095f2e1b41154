"""ht.plan, python -m halotile.plan, and check --ranks."""

import ctypes
import gc
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import jobs
import pytest
import torch
from forks import run_ranks
from sharded import STRATEGIES, chain
from support import ROOT, python
from zoo import CONFIGS, build, inputs_of, noise

import halotile.torch as ht
from bench.processes import status_bytes
from halotile import plan as command
from halotile.torch.sharding import specs


def measured_beside_planned(strategy, microbatches):
    model, x = chain(1024, 16), noise(512, 1024)
    rows = ht.plan(model, x, 2, "1GB", microbatches=microbatches, reserve=0).rows
    model(x).sum().backward()  # libraries take their own memory at first use
    del model
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = status_bytes("VmRSS")
    model = ht.shard(chain(1024, 16), strategy=strategy)
    optimizer = ht.AdamW(model.parameters())
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(2):
        with ht.microbatches(model, microbatches) as own:
            for _ in own:
                model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return status_bytes("VmHWM") - before, next(r.total for r in rows if r.strategy == strategy)


def with_exact_malloc(*arguments):
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: what is freed then leaves at once
    return measured_beside_planned(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_plan_is_within_a_tenth_of_the_peak(strategy):
    for measured, planned in run_ranks(
        2, with_exact_malloc, strategy, 4, variables={"HALOTILE_DEVICE": "cpu"}
    ):
        assert planned == pytest.approx(measured, rel=0.1)


def test_less_memory_takes_slower_settings_and_the_model_is_left_as_it_was():
    model = build("sana")
    inputs, state = inputs_of("sana", model, batch=8), dict(model.named_parameters())
    found = ht.plan(model, inputs, 4, "1 GiB", ema=True, reserve=0)
    assert (found.best.strategy, found.best.checkpointing, found.best.offloaded) == (
        "gradients",
        False,
        (),
    )
    tight = replace(found, memory=min(each.total for each in found.rows))
    assert (tight.best.strategy, tight.best.checkpointing) == ("all", True)
    assert 'strategy="all", gradient checkpointing, offload=True for ema and optimizer' in str(
        tight
    )
    assert "Nothing fits" in str(replace(found, memory=1000))
    assert all(each is state[name] and each.grad is None for name, each in model.named_parameters())
    assert not model.is_gradient_checkpointing
    for pattern, arguments in [("cards is 0", (0, "1GB")), ("memory is 'a lot'", (1, "a lot"))]:
        with pytest.raises(ValueError, match=pattern):
            ht.plan(model, inputs, *arguments)


@pytest.mark.parametrize("name", ["sd2_unet", "flux", "wan", "kl_vae"])
def test_the_command_takes_a_config(name, tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    monkeypatch.setattr(sys, "argv", ["plan", str(tmp_path), "--cards=2", "--memory=8gb"])
    with pytest.raises(SystemExit) as ended:
        command.main()
    assert not ended.value.code and "The fastest that fits" in capsys.readouterr().out


@pytest.mark.slow
def test_sana_fits_on_four_small_cards_and_the_engine_takes_what_is_planned(tmp_path):
    pipeline = command.Pipeline.of(ROOT / "examples/sana_1600m", torch.bfloat16)
    assert pipeline.trained.num_parameters() == 1_604_462_752
    for each in pipeline.models:
        ht.patch(each)
    found = ht.plan(
        pipeline.models,
        lambda: pipeline.run(1, 1024),
        4,
        "24GB",
        microbatches=8,
        compute_dtype=torch.bfloat16,
        ema=True,
    )
    row = next(r for r in found.rows if r.strategy == "all" and r.offloaded == ("frozen",))
    assert row.total < found.memory and not row.checkpointing

    models = []
    for each in pipeline.models:
        chosen, _ = specs.choose_specs(
            each, specs.Options(compute_dtype=torch.bfloat16, offload=True)
        )
        rows = specs.describe(chosen, "all").parameters[: len(chosen)]
        models.append([[getattr(row, name) for name, _ in row._fields_] for row in rows])
    (path := tmp_path / "plan.json").write_text(
        json.dumps({"models": models, "states": 3, "strategy": 0})
    )
    if jobs.HAS_GPU:
        pytest.skip("it needs four simulated GPUs")
    package = {"PYTHONPATH": ROOT / "bindings/python"}
    with jobs.job("nccl", 4, package, simulator=["--dry"]) as job:
        job.start_all([sys.executable, Path(__file__).with_name("dry_shards.py"), path])
        job.wait_until(lambda: all(each.poll() is not None for each in job.processes.values()))
        assert not any(each.returncode for each in job.processes.values()), job.report()
        peak = max(map(int, re.findall(r"held at most (\d+)", job.report())))
    print(f"the engine held {peak / 2**30:.2f} GiB")
    assert peak == pytest.approx(
        row.total - row.kinds["activations"] - row.kinds["reserve"], rel=0.03
    )


@pytest.mark.slow
def test_check_compares_sharded_with_unsharded_training(tmp_path):
    done = python("-m", "halotile.check", "--ranks=2")
    assert done.returncode == 0 and "the results agree" in done.stdout, done.stdout + done.stderr
    assert all(re.search(rf"\n{each} +\d", done.stdout) for each in STRATEGIES)


@pytest.mark.full
def test_check_takes_a_model_and_half_precision_on_ranks(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["sd2_unet"]))
    done = python("-m", "halotile.check", tmp_path, "--ranks=3", "--side=8", "--precision=bf16")
    assert done.returncode == 0 and "the results agree" in done.stdout, done.stdout + done.stderr
