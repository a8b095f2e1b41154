"""What users and libraries do to a model once it has been patched."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from zoo import DEVICE, build, inputs_of, relative_error

import halotile
import halotile.torch as ht
from halotile.check import TOLERANCE, Results
from halotile.torch.patches.rules import takes


def twins(model):
    patched = copy.deepcopy(model)
    ht.patch(patched)
    return model, patched


def wrap_around(conv):
    conv.padding_mode = "circular"


def override(conv):
    conv._conv_forward = lambda *arguments: 0.5 * type(conv)._conv_forward(conv, *arguments)


@pytest.mark.parametrize("change", [wrap_around, override])
def test_a_convolutions_new_options_are_followed(change):
    models = twins(build("sd2_unet"))
    for layer in (layer for model in models for layer in model.modules()):
        if isinstance(layer, nn.Conv2d):
            change(layer)
    inputs = inputs_of("sd2_unet", models[0])
    with pytest.warns(UserWarning, match="Conv2d runs in PyTorch"):
        assert max(Results.of(models[1], inputs).errors(Results.of(models[0], inputs))) < TOLERANCE


def test_unpatch_reaches_through_hooks_and_derived_classes():
    models = twins(build("sd2_unet"))
    for model in models:
        nn.utils.parametrizations.weight_norm(model.conv_in)
        for block in (model.down_blocks, model.up_blocks):
            for layer in block.modules():
                layer.forward = layer.forward  # as offloading hooks leave it
    ht.unpatch(models[1])
    inputs = inputs_of("sd2_unet", models[0])
    assert Results.of(models[1], inputs).errors(Results.of(models[0], inputs)) == (0, 0)


def test_diffusers_can_still_skip_a_block():
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    models = twins(build("flux"))
    for model in models:
        apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks"))
    with torch.no_grad():
        theirs, ours = (model(**inputs_of("flux", model))[0] for model in models)
    assert relative_error(ours, theirs) < TOLERANCE


def test_forward_mode_differentiation_falls_back_or_is_refused():
    models, x = twins(nn.Conv2d(2, 2, 1).to(DEVICE)), torch.randn(1, 2, 3, 3, device=DEVICE)
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        with pytest.warns(UserWarning, match="forward-mode"):
            theirs, ours = (forward_ad.unpack_dual(dual + model(dual)).tangent for model in models)
        assert torch.equal(ours, theirs)
        with pytest.raises(halotile.Unsupported, match="forward-mode"):
            ht.conv2d(dual, models[0].weight)
    with pytest.warns(UserWarning, match="torch.func"):
        assert torch.equal(*(torch.func.jvp(model, (x,), (x,))[1] for model in models))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rms_norms_default_eps_is_pytorchs_in_half_precision(dtype):
    x = 0.05 * torch.randn(4, 16, dtype=dtype, device=DEVICE)
    theirs, ours = (model(x) for model in twins(nn.RMSNorm(16, dtype=dtype, device=DEVICE)))
    assert relative_error(ours, theirs.double()) < 1e-2


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.GroupNorm(2, 4), torch.zeros(2, 6, 4).transpose(1, 2)),
        (nn.Conv2d(3, 8, 3), torch.zeros(6, 6, 3).permute(2, 0, 1)[None]),
        (nn.Conv2d(3, 8, 3), torch.zeros(6, 6, 3).permute(2, 0, 1)),
        (nn.Conv2d(3, 8, 3), torch.zeros(2, 5, 6, 3).permute(0, 3, 2, 1)),
        (nn.Conv2d(3, 8, 3), torch.zeros(2, 5, 6, 3).permute(0, 3, 1, 2)),
    ],
)
def test_a_permuted_input_gives_pytorchs_layout(layer, x):
    theirs, ours = (model(x).is_contiguous() for model in twins(layer))
    assert ours == theirs


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine with no GPU")
def test_a_gpu_that_we_cannot_use_is_left_to_pytorch():
    class OnGpu:
        dtype, device, is_nested = torch.float16, torch.device("cuda", 0), False

    with pytest.warns(UserWarning, match="runs in PyTorch, since .*driver"):
        assert not takes(nn.Conv2d(1, 1, 1), OnGpu())
