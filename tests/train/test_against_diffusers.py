"""diffusers and PyTorch replay what the trainer did, from its trace."""

import json
import math

import pytest
import torch
import yaml
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image
from replays import TOLERANCE, read_trace, relative_error, replay, save_random_pipeline
from safetensors.torch import load_file, save_file
from support import DEMO, TINY_MODEL, WEIGHTS, halotile, write_pictures

DEMO_MODEL = yaml.safe_load(DEMO.read_text())["model"]

# Between them, these use every option of UNet2DModel that halotile implements.
MODELS = {
    "demo": DEMO_MODEL,
    "ddpm_style_rgb": {
        "sample_size": [8, 12],
        "block_out_channels": [16, 32, 32],
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "UpBlock2D", "AttnUpBlock2D"],
        "attention_head_dim": None,
        "downsample_padding": 0,
        "flip_sin_to_cos": False,
        "freq_shift": 1,
        "norm_eps": 1e-6,
        "norm_num_groups": 8,
        "attn_norm_num_groups": 2,
    },
    "odd_widths_no_middle": TINY_MODEL
    | {
        "block_out_channels": [9, 21],
        "norm_num_groups": 3,
        "attention_head_dim": 7,
        "mid_block_type": None,
        "time_embedding_dim": 10,
    },
    "one_level_plain_middle": TINY_MODEL
    | {
        "sample_size": 7,
        "block_out_channels": [20],
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "add_attention": False,
    },
}


def use_model(work, model, source):
    size = model["sample_size"]
    shape = (*(size if isinstance(size, list) else [size, size]), model.get("in_channels", 3))
    work.configure(
        model=source,
        data=str(write_pictures(work.folder / "pictures", shape=shape)),
        label_dropout=0.3 if "num_class_embeds" in model else 0,
        sample_rows=0,
        eval_samples=0,
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_saved_model_gives_our_output_and_gradients(work, name):
    use_model(work, MODELS[name], MODELS[name])
    work.train(steps=3, ranks=2, batch=5, lr_schedule="constant")
    pipeline = DDPMPipeline.from_pretrained(work.out / "model", low_cpu_mem_usage=False)
    _, report = UNet2DModel.from_pretrained(work.out / "model/unet", output_loading_info=True)
    assert not any(report.values())
    # The saved config is spelt out in full, so check that it still means what the user wrote.
    as_written = UNet2DModel(**MODELS[name])
    as_written.load_state_dict(pipeline.unet.state_dict())

    work.train(steps=4, ranks=2, batch=5, lr_schedule="constant", trace=True)
    trace = read_trace(work, 4)
    for unet in (pipeline.unet, as_written):
        prediction, loss = replay(unet, pipeline.scheduler, trace)
        assert relative_error(trace["prediction"], prediction) < TOLERANCE
        assert work.metrics()[-1]["loss"] == pytest.approx(loss, rel=TOLERANCE)
        whole = float(torch.nn.utils.get_total_norm([p.grad for p in unet.parameters()]))
        assert work.metrics()[-1]["gradient_norm"] == pytest.approx(whole, rel=TOLERANCE)
        for key, parameter in unet.named_parameters():
            error = relative_error(trace[f"gradient.{key}"], parameter.grad, 0.01 * whole)
            assert error < TOLERANCE, key


@pytest.mark.parametrize(
    ("betas", "prediction"),
    [("squaredcos_cap_v2", "v_prediction"), ("linear", "epsilon"), ("scaled_linear", "epsilon")],
)
def test_fine_tuning_follows_pytorchs_adamw(work, betas, prediction):
    start = save_random_pipeline(
        work.folder / "start", TINY_MODEL, beta_schedule=betas, prediction_type=prediction
    )
    steps, warm_up, rate, clip = 6, 2, 0.002, 0.5
    work.train(
        model=start, steps=steps, ranks=3, weight_decay=0.3, max_grad_norm=clip, beta2=0.9, trace=1
    )

    pipeline = DDPMPipeline.from_pretrained(start, low_cpu_mem_usage=False)
    before = {key: value.clone() for key, value in pipeline.unet.state_dict().items()}
    optimizer = torch.optim.AdamW(pipeline.unet.parameters(), betas=(0.9, 0.9), weight_decay=0.3)
    for step, logged in enumerate(work.metrics(), start=1):
        decay = (1 + math.cos(math.pi * (step - 1 - warm_up) / (steps - warm_up))) / 2
        optimizer.param_groups[0]["lr"] = rate * (step / warm_up if step <= warm_up else decay)
        _, loss = replay(pipeline.unet, pipeline.scheduler, read_trace(work, step))
        assert torch.nn.utils.clip_grad_norm_(pipeline.unet.parameters(), clip) > clip
        optimizer.step()
        assert logged["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])
        assert logged["loss"] == pytest.approx(loss, rel=TOLERANCE)

    # A key's bias has no true gradient, and Adam blows its rounding noise up to a full step.
    keys = [key for key in before if not key.endswith("to_k.bias")]
    ours, theirs = load_file(work.out / WEIGHTS), pipeline.unet.state_dict()
    moves = [torch.cat([(w[k] - before[k]).flatten() for k in keys]) for w in (ours, theirs)]
    assert relative_error(*moves) < 10 * TOLERANCE  # of the change, which is 2% of the weights


def test_weights_start_as_pytorchs_do(work):
    use_model(work, DEMO_MODEL, DEMO_MODEL)
    work.train(steps=1, batch=1, lr=0)
    assert "1114209 parameters" in work.said
    ours = load_file(work.out / WEIGHTS)
    torch.manual_seed(0)
    for key, theirs in UNet2DModel(**DEMO_MODEL).state_dict().items():
        if "norm" in key:
            assert torch.equal(ours[key], theirs), key
        elif theirs.numel() >= 32:
            slack = 5 / math.sqrt(theirs.numel())
            assert float(ours[key].std() / theirs.std()) == pytest.approx(1, abs=slack), key
            assert abs(float(ours[key].mean() / theirs.std())) < slack, key


@pytest.mark.parametrize(
    ("guidance", "scheduler"),
    [
        (2, {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}),
        (1, {"timestep_spacing": "trailing", "clip_sample": False}),
        (1, {"steps_offset": 1, "clip_sample_range": 0.5, "num_train_timesteps": 200}),
    ],
)
def test_sampling_follows_diffusers_ddim(tmp_path, guidance, scheduler):
    folder = save_random_pipeline(tmp_path / "model", TINY_MODEL, **scheduler)
    (folder / "halotile.json").write_text(json.dumps({"format_version": 1, "no_class_label": 3}))
    options = ["--steps", 7, "--rows", 2, "--labels", "2,0,1", "--guidance", guidance, "--ranks", 2]
    halotile("sample", folder, "--out", tmp_path / "s.safetensors", *options)
    ours = load_file(tmp_path / "s.safetensors")
    assert ours["labels"].tolist() == [2, 0, 1] * 2

    pipeline = DDPMPipeline.from_pretrained(folder, low_cpu_mem_usage=False)
    ddim = DDIMScheduler.from_config(pipeline.scheduler.config)
    ddim.set_timesteps(7)
    pictures, labels = ours["noise"], ours["labels"].long()
    with torch.no_grad():
        for t in ddim.timesteps:
            plain = pipeline.unet(pictures, t, torch.full_like(labels, 3)).sample
            guided = plain + guidance * (pipeline.unet(pictures, t, labels).sample - plain)
            pictures = ddim.step(guided, t, pictures).prev_sample
    assert relative_error(ours["pixels"], pictures) < TOLERANCE


def test_the_png_holds_the_samples_row_by_row(tmp_path):
    folder = save_random_pipeline(tmp_path / "model", MODELS["ddpm_style_rgb"])
    for name in ("s.png", "s.safetensors"):
        halotile("sample", folder, "--out", tmp_path / name, "--steps", 2, "--rows", 2)
    pixels = load_file(tmp_path / "s.safetensors")["pixels"]
    grid = Image.open(tmp_path / "s.png")
    zoom, gap = 6, 2
    assert grid.size == (8 * (12 * zoom + gap) + gap, 2 * (8 * zoom + gap) + gap)
    for index, y, x in [(0, 0, 0), (7, 3, 11), (10, 7, 5)]:
        left, top = index % 8 * (12 * zoom + gap) + gap, index // 8 * (8 * zoom + gap) + gap
        expected = (pixels[index, :, y, x].clamp(-1, 1) + 1) * 127.5
        found = grid.getpixel((left + x * zoom, top + y * zoom))
        assert found == pytest.approx(expected.tolist(), abs=0.51)


def test_diffusers_pipeline_runs_an_unconditional_model(work):
    use_model(work, MODELS["ddpm_style_rgb"], MODELS["ddpm_style_rgb"])
    work.train(steps=1)
    pipeline = DDPMPipeline.from_pretrained(work.out / "model", low_cpu_mem_usage=False)
    assert pipeline(num_inference_steps=2).images[0].size == (12, 8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_with_old_names_load(work, dtype):
    start = save_random_pipeline(work.folder / "start", TINY_MODEL)
    path = start / "unet" / "diffusion_pytorch_model.safetensors"
    weights = {key: value.to(dtype) for key, value in load_file(path).items()}
    old_names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    renamed = weights
    for new, old in old_names.items():
        renamed = {key.replace(new, old): value for key, value in renamed.items()}
    save_file(renamed, path)

    work.train(model=start, steps=1, lr=0)
    ours = load_file(work.out / WEIGHTS)
    assert all(torch.equal(ours[key], value.float()) for key, value in weights.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_weights_that_overflowed_are_refused(work, dtype):
    start = save_random_pipeline(work.folder / "start", TINY_MODEL)
    path = start / "unet" / "diffusion_pytorch_model.safetensors"
    weights = {key: value.to(dtype) for key, value in load_file(path).items()}
    weights["conv_in.bias"][3] = torch.finfo(dtype).max
    weights["conv_out.bias"][0] = -math.inf
    save_file(weights, path)
    assert "conv_out.bias holds NaN or infinity" in work.refusal(model=start)


def test_fine_tuning_keeps_the_schedulers_variance_type(work):
    start = save_random_pipeline(work.folder / "start", TINY_MODEL, variance_type="fixed_large")
    work.train(model=start, steps=1)
    scheduler = DDPMScheduler.from_pretrained(work.out / "model" / "scheduler")
    assert scheduler.config.variance_type == "fixed_large"
