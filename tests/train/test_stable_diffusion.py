"""UNet2DConditionModel, against diffusers."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from caches import (
    PROMPTS,
    SCALING,
    SD2,
    TINY_SD,
    build,
    embedding,
    make_cache,
    save_vae,
    text_workspace,
)
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DPMSolverMultistepScheduler,
    UNet2DConditionModel,
)
from diffusers.training_utils import EMAModel
from PIL import Image
from replays import TOLERANCE, read_trace, relative_error, replay
from safetensors.torch import load_file
from support import WEIGHTS, halotile

pytestmark = pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")  # of diffusers
NOISE = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
NOISE |= {"clip_sample": False, "set_alpha_to_one": False, "steps_offset": 1}
# Between them, these use every option that halotile implements.
MODELS = {
    "sd2": SD2,
    "sd15_style": SD2 | {"use_linear_projection": False, "attention_head_dim": 8},
    "deep_without_middle": TINY_SD
    | {"transformer_layers_per_block": [2, 1], "mid_block_type": None, "layers_per_block": 2}
    | {"norm_eps": 1e-3, "upcast_attention": True, "downsample_padding": 0},
    "deep_middle": TINY_SD | {"transformer_layers_per_block": [1, 2], "time_embedding_dim": 20},
}


def save_start(folder, model=TINY_SD, scheduler=DDIMScheduler, **noise):
    unet = build("sd2_unet", **model)
    unet.save_pretrained(folder / "unet")
    scheduler.from_config(NOISE | noise).save_pretrained(folder / "scheduler")
    return unet


@pytest.fixture(scope="module")
def larger_cache(tmp_path_factory):
    return make_cache(tmp_path_factory.mktemp("larger"), size=128)


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_match_diffusers(larger_cache, tmp_path, name):
    prediction_type = "v_prediction" if name == "sd2" else "epsilon"
    unet = save_start(tmp_path / "start", MODELS[name], prediction_type=prediction_type)
    work = text_workspace(tmp_path, larger_cache, model=str(tmp_path / "start"), sample_rows=0)
    work.train(steps=1, lr=0, ranks=2, trace=True)
    trace = read_trace(work, 1)
    saved, report = UNet2DConditionModel.from_pretrained(
        work.out / "model/unet", output_loading_info=True
    )
    assert not any(report.values()) and saved.config.sample_size == 16
    for model, folder in ((unet, tmp_path / "start"), (saved, work.out / "model")):
        prediction, loss = replay(model, DDIMScheduler.from_pretrained(folder / "scheduler"), trace)
        assert relative_error(trace["prediction"], prediction) < TOLERANCE
        assert work.metrics()[0]["loss"] == pytest.approx(loss, rel=TOLERANCE)
        whole = float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))
        for key, parameter in model.named_parameters():
            error = relative_error(trace[f"gradient.{key}"], parameter.grad, 0.01 * whole)
            assert error < TOLERANCE, key


@pytest.mark.parametrize(
    ("sampler", "scheduler", "noise"),
    [
        ("ddim", "PNDMScheduler", {}),
        ("ddim", "EulerDiscreteScheduler", {"prediction_type": "v_prediction"}),
        ("dpm++", "DDIMScheduler", {}),
        ("dpm++", "DDIMScheduler", {"timestep_spacing": "trailing"}),
        ("dpm++", "DPMSolverMultistepScheduler", {"prediction_type": "v_prediction"}),
    ],
)
def test_samplers_follow_diffusers(cache, tmp_path, sampler, scheduler, noise):
    unet = save_start(tmp_path, scheduler=getattr(diffusers, scheduler), **noise)
    vae = AutoencoderKL.from_pretrained(save_vae(tmp_path / "vae"))
    config = json.loads((tmp_path / "scheduler/scheduler_config.json").read_text())
    config = {"clip_sample": False} | config  # as StableDiffusionPipeline has it
    solver = (DDIMScheduler if sampler == "ddim" else DPMSolverMultistepScheduler).from_config(
        config
    )
    options = ["--cache", cache, "--sampler", sampler, "--guidance=3", "--ranks=3", "--rows=1"]
    text = torch.stack([embedding(each) for each in PROMPTS])
    for steps in (1, 2, 7, 16):
        halotile("sample", tmp_path, "-o", tmp_path / "s.safetensors", "--steps", steps, *options)
        ours = load_file(tmp_path / "s.safetensors")
        solver.set_timesteps(steps)
        latents = ours["noise"]
        with torch.no_grad():
            for t in solver.timesteps:
                plain = unet(latents, t, embedding("").expand_as(text)).sample
                guided = plain + 3 * (unet(latents, t, text).sample - plain)
                latents = solver.step(guided, t, latents).prev_sample
            assert relative_error(ours["latents"], latents) < TOLERANCE, steps
            assert relative_error(ours["pixels"], vae.decode(latents / SCALING).sample) < TOLERANCE


def test_the_average_and_the_linear_rate_follow_diffusers(cache, tmp_path):
    work = text_workspace(tmp_path, cache, ema_decay=0.3, lr_schedule="linear", sample_rows=0)
    work.train(steps=7, save_every=1, keep_checkpoints=7, ranks=2, lr=0.01, precision="bf16")
    weights = [load_file(work.checkpoint(step) / "weights.safetensors") for step in range(1, 8)]
    average = EMAModel(weights[0].values(), decay=0.3)
    for each in weights:
        average.step(value.requires_grad_() for value in each.values())
    ours = load_file(work.out / WEIGHTS)
    for key, wanted in zip(weights[0], average.shadow_params, strict=True):
        assert relative_error(ours[key], wanted) < 1e-6, key
    assert relative_error(ours["conv_in.weight"], weights[-1]["conv_in.weight"].detach()) > 1e-3
    rates = [line["lr"] for line in work.metrics()]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.008, 0.006, 0.004, 0.002])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_way_of_running_changes_a_bit(tmp_path, precision):
    shapes = [(40, 40), (64, 16), (16, 64)]
    cache = make_cache(tmp_path, "--buckets", "--step=16", "--flip", sizes=shapes)
    settings = {"precision": precision, "ema_decay": 0.9, "flip": True, "eval_every": 2}
    settings |= {"guidance": [1, 4], "sampler": "dpm++", "keep_checkpoints": 3, "save_every": 1}

    def run(name, **keys):
        return text_workspace(tmp_path / name, cache, **settings).train(**keys)

    unbroken = run("plain", ranks=1, threads=1)
    wanted = unbroken.results()
    assert {"step-000002-guidance-1.png", "step-000004-guidance-4.png"} < wanted.keys()
    for ranks, sharding in ((2, "all"), (3, "gradients"), (2, "none")):
        other = run(sharding, ranks=ranks, sharding=sharding, gradient_checkpointing=ranks == 2)
        assert other.results() == wanted, sharding
    assert unbroken.train(resume=2, ranks=3, env={"HALOTILE_SHUFFLE_SEED": "5"}).results() == wanted
    without = run("without", eval_every=0).results()
    assert all(wanted[key] == without[key] for key in without)


def test_evaluation_uses_the_average(cache, tmp_path):
    work = text_workspace(tmp_path, cache, ema_decay=0.9, lr=0.02).train()
    halotile("sample", work.out, "--out", tmp_path / "s.png", "--rows=1", "--steps=2")
    assert (tmp_path / "s.png").read_bytes() == (work.out / "samples/step-000004.png").read_bytes()
    again = text_workspace(tmp_path / "again", cache, model=str(work.out / "model"))
    assert again.train(steps=1, lr=0).evaluations()[-1]["loss"] == work.evaluations()[-1]["loss"]
    assert "warning" not in again.said


def test_the_average_may_begin_and_end_in_mid_run(cache, tmp_path):
    work = text_workspace(tmp_path, cache, sample_rows=0).train(steps=2)
    start = load_file(work.out / WEIGHTS)["conv_in.weight"]
    assert "ema_decay from 0.0 to 0.2" in work.train(steps=3, ema_decay=0.2).said
    latest = load_file(work.checkpoint(3) / "weights.safetensors")["conv_in.weight"]
    average = load_file(work.out / WEIGHTS)["conv_in.weight"]
    assert relative_error(average, 0.2 * start + 0.8 * latest) < 1e-6
    work.train(steps=4)
    assert (work.out / WEIGHTS).read_bytes() == (
        work.checkpoint(4) / "weights.safetensors"
    ).read_bytes()


def test_a_pipeline_with_another_encoder_is_told_so(cache, tmp_path):
    save_start(tmp_path / "start")
    save_vae(tmp_path / "start/vae", block_out_channels=[8, 8, 8, 8])
    work = text_workspace(tmp_path, cache, model=str(tmp_path / "start")).train(steps=1)
    assert "is not the one that made the latents" in work.said


def test_a_pipeline_of_fp16_variants_with_lists_and_another_scheduler_is_read(cache, tmp_path):
    lists = {"layers_per_block": [1, 1], "only_cross_attention": [False, False]}
    unet = build("sd2_unet", **TINY_SD | lists).half()
    unet.save_pretrained(tmp_path / "start/unet", variant="fp16")
    diffusers.KDPM2DiscreteScheduler().save_pretrained(tmp_path / "start/scheduler")
    work = text_workspace(tmp_path, cache, model=str(tmp_path / "start")).train(steps=1, lr=0)
    assert torch.equal(load_file(work.out / WEIGHTS)["conv_in.weight"], unet.conv_in.weight.float())


def test_samples_for_captions_go_into_a_folder(cache, tmp_path):
    work = text_workspace(tmp_path, shutil.copytree(cache, tmp_path / "cache")).train(steps=1)
    options = ["--captions=5", "--rows=14", "--steps=1", "--guidance=1"]
    halotile("sample", work.out, "--out", f"{tmp_path}/made/", *options)
    halotile("sample", work.out, "--out", tmp_path / "s.safetensors", *options, "--ranks=2")
    pixels = load_file(tmp_path / "s.safetensors")["pixels"].clamp(-1, 1).permute(0, 2, 3, 1)
    made = np.stack([Image.open(each) for each in sorted((tmp_path / "made").iterdir())])
    assert (
        made.shape == (70, 32, 32, 3) and np.abs(made - 127.5 * (pixels.numpy() + 1)).max() < 0.51
    )

    def refusal(*options):
        return halotile("sample", work.out, "--out", f"{tmp_path}/made/", *options, status=1)

    assert "holds more pictures from before" in refusal()
    assert "the cache has 10" in refusal("--captions=11")
    assert "--prompt='a new one'" in refusal("--prompt", PROMPTS[0], "--prompt", "a new one")
    shutil.rmtree(tmp_path / "cache")
    assert "give --cache" in refusal()
