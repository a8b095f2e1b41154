"""Patched models against diffusers' own."""

import os
import subprocess
import sys
import warnings

import diffusers
import pytest
import torch
from support import ROOT
from zoo import CONFIGS, DEVICE, build, inputs_of

import halotile.torch as ht
from halotile.check import TOLERANCE, Results

# Options that the usual configs leave at one value.
VARIANTS = {
    "sd15": (
        "sd2_unet",
        {
            "use_linear_projection": False,
            "only_cross_attention": False,
            "mid_block_scale_factor": 2,
        },
    ),
    "sana_with_qk_norm": (
        "sana",
        {"qk_norm": "rms_norm_across_heads", "norm_elementwise_affine": True},
    ),
    "wan_from_an_image": ("wan", {"image_dim": 10, "added_kv_proj_dim": 36}),
    "dc_ae_with_shuffles": (
        "dc_ae",
        {"upsample_block_type": "pixel_shuffle", "downsample_block_type": "pixel_unshuffle"},
    ),
}
MODELS = {name: (name, {}) for name in CONFIGS} | VARIANTS


def patched_results(model, inputs, dtype=torch.float32):
    report = ht.patch(model)
    assert report.swapped and not report.left, report
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "halotile")
        return Results.of(model, inputs, dtype)


@pytest.mark.parametrize("name", MODELS)
def test_output_and_gradients_match_in_fp32(name):
    model = build(MODELS[name][0], **MODELS[name][1])
    # ReLU's kinks make this one's gradients jump: on input 0, PyTorch's own are 1e-4 from fp64's.
    inputs = inputs_of(MODELS[name][0], model, seed=1 if name == "dc_ae_with_shuffles" else 0)
    reference = Results.of(model, inputs)
    assert all(0 < error < TOLERANCE for error in patched_results(model, inputs).errors(reference))


@pytest.mark.parametrize("name", CONFIGS)
def test_errs_less_than_twice_pytorch_under_bf16_autocast(name):
    model = build(name)
    ratios = []
    # DC-AE divides by sums of ReLUs that can be near 0, so one draw's errors are luck on both
    # sides.
    for seed in range(7 if name == "dc_ae" else 1):
        ht.unpatch(model)
        inputs = inputs_of(name, model, seed=seed)
        reference, theirs = Results.of(model, inputs), Results.of(model, inputs, torch.bfloat16)
        ours = patched_results(model, inputs, torch.bfloat16)
        assert ours.output.dtype == theirs.output.dtype
        ratios.append(torch.tensor(ours.errors(reference)) / torch.tensor(theirs.errors(reference)))
    assert all(0.1 < ratio < 2 for ratio in torch.stack(ratios).median(0).values), ratios


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_in_bf16_runs_without_gradients(name):
    model = build(name)
    with torch.no_grad():
        reference = model(**inputs_of(name, model))[0]
        inputs = inputs_of(name, model.to(torch.bfloat16))
        theirs = model(**inputs)[0]
        ht.patch(model)
        ours = model(**inputs)[0]
    if name == "flux_controlnet":
        reference, theirs, ours = reference[0], theirs[0], ours[0]
    assert ours.dtype == theirs.dtype and (ours.is_contiguous() or not theirs.is_contiguous())
    assert (ours - reference).norm() < 2 * (theirs - reference).norm()


class Ops(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        self.calls.append((op.name(), arguments))
        return op(*arguments, **named or {})


@pytest.mark.parametrize("name", CONFIGS)
def test_none_of_pytorchs_own_kernels_is_left_and_images_stay_channels_last(name):
    model = build(name)
    ht.patch(model)
    with Ops() as seen:
        Results.of(model, inputs_of(name, model))
    theirs = [op for op, _ in seen.calls if op.startswith("aten")]
    for word in ("convolution", "_norm", "attention", "upsample", "softmax"):
        assert not [op for op in theirs if word in op]
    images = [
        each[0]
        for op, each in seen.calls
        if op in ("halotile::resnet", "halotile::conv2d", "halotile::group_norm")
    ]
    # The model's input, and a VAE's latents, come in PyTorch's usual layout.
    assert len([each for each in images if each.stride(1) != 1]) <= 4


def test_odd_sizes_and_a_key_mask():
    model = build("sd2_unet")
    inputs = inputs_of("sd2_unet", model, side=9)
    inputs["encoder_attention_mask"] = (
        torch.arange(77, device=DEVICE) < torch.tensor([[9], [77]], device=DEVICE)
    ).float()
    reference = Results.of(model, inputs)
    assert max(patched_results(model, inputs).errors(reference)) < TOLERANCE


def test_an_sd_unet_keeps_a_quarter_less_for_backward():
    model = build("sd2_unet")
    inputs = inputs_of("sd2_unet", model, side=32)
    before = Results.of(model, inputs).saved_bytes
    assert patched_results(model, inputs).saved_bytes < 0.75 * before


@pytest.mark.slow
def test_with_the_oldest_diffusers():
    if "HALOTILE_TEST_OLDEST" in os.environ:
        assert diffusers.__version__.startswith("0.35")
        return
    settings = {"HALOTILE_TEST_OLDEST": "1", "PYTHONPATH": str(ROOT / ".venv" / "oldest")}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout
