"""What earlier releases wrote opens whole. Their last bits were another processor's."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from caches import read_store
from safetensors.torch import load_file
from sharded import error, on_ranks
from simulator import GPUSIM, needs_programs
from stored import PRECOMPUTE, sharded_things, train_two_steps
from support import ROOT, WEIGHTS, halotile

import halotile.torch as ht

pytestmark = pytest.mark.slow
LATER = "two-steps-later.safetensors"


@pytest.fixture(params=sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name)
def samples(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "samples")


def test_a_run_resumes_from_its_checkpoint_and_cache(samples):
    shutil.copytree(samples / "checkpoint/step-000002", samples / "run/checkpoints/step-000002")
    said = halotile("train", "config.yaml", cwd=samples)
    assert "resuming from step 2" in said and "warning" not in said and "changed" not in said
    assert (
        error(load_file(samples / "run" / WEIGHTS), load_file(samples / "checkpoint" / LATER))
        < 1e-4
    )


def test_a_cache_opens_from_python_and_is_not_computed_again(samples):
    def shards():
        return {each: each.stat().st_mtime_ns for each in samples.glob("cache/*/shard-*")}

    _, lines, tensors = read_store(samples / "cache/latents")
    for line, sample in zip(lines, ht.Cache(samples / "cache/latents"), strict=True):
        assert sample["latents"].equal(tensors[f"{line['entry']}/latents"])
    before = shards()
    halotile(*PRECOMPUTE, cwd=samples)
    assert shards() == before and len(before) >= 2


def resume(folder):
    things, notes = sharded_things(), {"epoch": 0}
    assert ht.load(folder, *things, notes=notes) == 2 and notes == {"epoch": 7}
    return error(train_two_steps(things, 2), load_file(folder / LATER))


def test_a_sharded_checkpoint_resumes_on_other_ranks(samples):
    assert on_ranks(1, resume, samples / "sharded")[0] < 1e-5


@needs_programs
def test_a_tuning_file_gives_back_its_choices(samples):
    program = "import halotile; print(halotile.Stream(0).tuning(), end='')"
    variables = {"HALOTILE_TUNING": samples / "h100.tuning", "PYTHONPATH": ROOT / "bindings/python"}
    done = subprocess.run(
        [GPUSIM, "--sms=4", sys.executable, "-c", program],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if re.search(r"this machine has 'build: kernel set 1, CUDA (?!13\.0')", done.stderr):
        pytest.skip("a tuning holds for one CUDA, and the sample's is 13.0")
    choices = [
        line for line in variables["HALOTILE_TUNING"].read_text().splitlines() if "->" in line
    ]
    assert len(choices) > 3 and set(choices) <= set(done.stdout.splitlines()), done.stderr
