"""Resuming, and what happens when a checkpoint or the disk is not as it should be."""

import json
import resource
import shutil

import pytest
from support import WEIGHTS, halotile, write_pictures


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[-9] ^= 1
    path.write_bytes(contents)


def edit_manifest(**fields):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


DAMAGE = {
    "missing weights": ("weights.safetensors", lambda path: path.unlink()),
    "cut optimizer": ("optimizer.safetensors", truncate),
    "flipped bit": ("weights.safetensors", flip_a_bit),
    "cut manifest": ("manifest.json", truncate),
    "edited manifest": ("manifest.json", edit_manifest(examples_seen=1)),
    "empty manifest": ("manifest.json", lambda path: path.write_text("{}")),
}


@pytest.fixture
def done(work, unbroken):
    """A finished run, with checkpoints of steps 6 and 8."""
    shutil.copytree(unbroken.out, work.out)
    assert work.checkpoint_names() == ["step-000006", "step-000008"]
    return work


@pytest.mark.parametrize("kind", DAMAGE)
def test_s6_a_damaged_checkpoint_is_named_and_passed_over(done, unbroken, kind):
    name, damage = DAMAGE[kind]
    damage(done.checkpoint(8) / name)
    assert f"step-000008/{name}" in done.refusal(resume=8)

    done.train(ranks=3)
    assert "passing over the damaged checkpoint of step 8" in done.said and name in done.said
    assert "resuming from step 6" in done.said
    assert done.results() == unbroken.results()
    assert "step-000008.set-aside" in done.checkpoint_names()


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_again(done):
    for step in (6, 8):
        truncate(done.checkpoint(step) / "weights.safetensors")
    assert "every checkpoint" in done.refusal()


def test_a_newer_format_is_refused_and_left_alone(done):
    edit_manifest(format_version=2)(done.checkpoint(8) / "manifest.json")
    assert "format version 2" in done.refusal()
    assert done.checkpoint_names() == ["step-000006", "step-000008"]


def test_a_manifest_saved_again_by_another_tool_still_opens(done):
    path = done.checkpoint(8) / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), sort_keys=True, indent="\t")
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "already done" in done.train().said


def test_resuming_from_a_named_step(done, unbroken):
    assert "only steps 8, 6" in done.refusal(resume=3)
    assert "resuming from step 6" in done.train(resume=6, ranks=2).said
    assert done.results() == unbroken.results()


def test_a_finished_run_makes_its_outputs_again(done, unbroken):
    shutil.rmtree(done.out / "model")
    shutil.rmtree(done.out / "samples")
    assert "already done" in done.train().said
    assert done.results() == unbroken.results()


def test_a_run_can_be_steered_and_says_so(done):
    done.train(steps=10, lr=0.001, keep_checkpoints=1)
    assert "lr from 0.002 to 0.001, steps from 8 to 10" in done.said
    assert [line["step"] for line in done.metrics()] == list(range(1, 11))
    assert done.checkpoint_names() == ["step-000010"]


def test_another_run_cannot_take_over_the_folder(done):
    other_data = write_pictures(done.folder / "other", count=24)
    assert "seed is 5, but the run in" in done.refusal(seed=5)
    assert "data is [24,8,8,1]" in done.refusal(data=other_data)
    assert "prediction_type is epsilon" in done.refusal(prediction_type="epsilon")
    assert "model.layers_per_block is 2" in done.refusal(**{"model.layers_per_block": 2})
    assert "already at step 8" in done.refusal(steps=7)
    shutil.rmtree(done.out / "checkpoints")
    assert "would overwrite" in done.refusal()


def test_other_starting_weights_are_another_run(done, unbroken):
    assert "started from random values" in done.refusal(model=unbroken.out / "model")

    shutil.rmtree(done.out)
    start = shutil.copytree(unbroken.out / "model", done.folder / "start")
    done.train(model=start, steps=1)
    assert "resuming from step 1" in done.train(model=start, steps=2).said
    assert "model gives random values" in done.refusal()
    flip_a_bit(start / "unet" / "diffusion_pytorch_model.safetensors")
    assert "started from weights with crc32" in done.refusal(model=start)


def test_a_run_resumes_with_its_own_model_as_the_model(done, unbroken):
    assert done.train(model=done.out / "model", resume=6).results() == unbroken.results()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loss_that_is_not_finite_stops_the_run_and_spoils_nothing(done, unbroken, ranks):
    done.train(status=1, steps=20, lr=1e30, save_every=5, ranks=ranks)
    assert done.said.count("must be finite") == 1 and "at step 10" in done.said
    assert done.checkpoint_names() == ["step-000006", "step-000008"]
    assert (done.out / WEIGHTS).read_bytes() == (unbroken.out / WEIGHTS).read_bytes()
    assert done.train().results() == unbroken.results()


def test_a_diverging_run_does_not_push_out_its_good_checkpoints(done, unbroken):
    # Step 9 has a finite loss, and saves finite weights that are far too large to use.
    done.train(status=1, steps=20, lr=1e30, save_every=1, keep_checkpoints=1)
    assert "step-000008" in done.checkpoint_names()
    assert "resume=8" in done.said
    assert done.train(resume=8).results() == unbroken.results()


def test_a_full_disk_is_a_clear_error_and_loses_nothing(done, unbroken):
    limit = (done.checkpoint(8) / "optimizer.safetensors").stat().st_size - 1
    said = halotile(
        *done.arguments({"steps": 10}),
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "could not write" in said and "optimizer.safetensors" in said
    assert done.checkpoint_names() == ["step-000006", "step-000008"]
    assert done.train().results() == unbroken.results()
