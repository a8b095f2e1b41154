"""A tiled VAE equals diffusers' untiled one."""

import copy
import random

import pytest
import torch
from forks import run_ranks
from vaes import (
    FAMILIES,
    SHALLOW,
    TOLERANCE,
    apply,
    input_for,
    least_memory,
    noise,
    outcome,
    shallow,
)
from zoo import DEVICE, build, relative_error

import halotile.torch as ht

halves = pytest.mark.parametrize("encode", [False, True], ids=["decode", "encode"])

VARIANTS = {
    "flux": (
        "kl_vae",
        SHALLOW["kl_vae"]
        | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False},
    ),
    "kl without attention": ("kl_vae", SHALLOW["kl_vae"] | {"mid_block_add_attention": False}),
    "dc with shuffles": (
        "dc_ae",
        {
            "upsample_block_type": "pixel_shuffle",
            "downsample_block_type": "pixel_unshuffle",
            "encoder_layers_per_block": [0, 1, 1, 1],
            "decoder_layers_per_block": [0, 1, 2, 1],
            "decoder_qkv_multiscales": [[], [], [], [3, 5]],
            "decoder_act_fns": ["silu", "relu", "silu", "silu"],
        },
    ),
    "wan 2.2": (
        "wan_vae",
        {
            "is_residual": True,
            "patch_size": 2,
            "in_channels": 12,
            "out_channels": 12,
            "decoder_base_dim": 12,
        },
    ),
} | {name: (name, {}) for name in FAMILIES}


@halves
@pytest.mark.parametrize("variant", VARIANTS)
def test_results_and_gradients_match_diffusers(variant, encode):
    name, changes = VARIANTS[variant]
    vae = build(name, **changes)
    x = input_for(vae, encode, 5, 3, samples=2, frames=3)
    if variant == "dc_ae" and encode:
        # That one puts a ReLU's input 2e-8 from 0, where rounding moves any fp32 gradient by 1e-2.
        x = noise(*x.shape, seed=10)
    wanted = outcome(vae, x, encode)
    whole = outcome(ht.tile(vae), x, encode)
    thin = outcome(ht.tile(vae, band_rows=1, chunk_frames=2), x, encode)
    assert max(*whole.errors(wanted), *thin.errors(wanted)) < TOLERANCE
    assert torch.equal(thin.y, whole.y)


@pytest.mark.parametrize("seed", range(12))
def test_any_size_under_any_limit_matches_diffusers(seed):
    pick, encode = random.Random(seed), seed % 2 == 0
    vae = shallow(FAMILIES[seed % 3])
    sizes = (pick.randint(1, most) for most in (24, 24, 3, 4))
    x = input_for(vae, encode, *sizes)
    wanted, whole = outcome(vae, x, encode), outcome(ht.tile(vae), x, encode)
    spill = pick.random() < 0.5
    memory = int(least_memory(vae, x, encode, True, spill=spill) * pick.uniform(1, 1.3))
    found = outcome(ht.tile(vae, memory, spill=spill), x, encode)
    assert max(found.errors(wanted)) < TOLERANCE
    assert torch.equal(found.y, whole.y)


@pytest.mark.parametrize("seed", range(12))
def test_any_set_of_trained_weights_without_the_inputs_gradient(seed):
    pick, encode = random.Random(seed), seed % 2 == 0
    vae = shallow(FAMILIES[seed % 3])
    for weight in vae.parameters():
        weight.requires_grad_(seed < 6 or pick.random() < 0.3)
    x = input_for(vae, encode, 16, 16)
    wanted = outcome(vae, x, encode, input_gradient=False)
    memory = least_memory(vae, x, encode, True, False, spill=False)
    found = outcome(ht.tile(vae, memory, spill=False), x, encode, input_gradient=False)
    assert max(found.errors(wanted)) < TOLERANCE


@halves
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_half_precision_is_within_twice_pytorchs_error(name, dtype, encode):
    """The median of five inputs: one ReLU that rounds the other way can triple either's error."""
    vae = shallow(name).to(dtype)
    exact, tiled, ratios = copy.deepcopy(vae).double(), ht.tile(copy.deepcopy(vae), band_rows=3), []
    for seed in range(5):
        x = noise(*input_for(vae, encode, 6, 4).shape, seed=seed).to(dtype)
        wanted = outcome(exact, x.double(), encode)
        ours, theirs = outcome(tiled, x, encode), outcome(vae, x, encode)
        assert ours.y.dtype == dtype
        ratios.append(torch.tensor(ours.errors(wanted)) / torch.tensor(theirs.errors(wanted)))
    assert torch.stack(ratios).median(0).values.max() < 2


def test_attention_over_more_keys_than_one_run_holds():
    one_level = {
        "block_out_channels": [8],
        "down_block_types": ["DownEncoderBlock2D"],
        "up_block_types": ["UpDecoderBlock2D"],
    }
    vae = build("kl_vae", **SHALLOW["kl_vae"] | one_level)
    with torch.no_grad():
        vae.decoder.mid_block.attentions[0].to_q.weight *= 8  # so that the runs' shares differ
    z = noise(1, 4, 170, 100) + torch.linspace(-2, 2, 170, device=DEVICE)[:, None]
    # At this length, PyTorch's own fp32 gradients are off by 1e-4.
    wanted = outcome(copy.deepcopy(vae).double(), z.double(), False)
    banded = outcome(ht.tile(vae, band_rows=48), z, False)
    assert max(banded.errors(wanted)) < TOLERANCE
    with torch.no_grad():
        assert torch.equal(apply(ht.tile(vae), z, False), banded.y)


@halves
@torch.no_grad()
def test_v1_no_seam_and_no_shift_of_colour(encode):
    vae = build("kl_vae")
    x = input_for(vae, encode, 48, 48)
    x += torch.tensor([2.0, -2.0], device=DEVICE).repeat_interleave(x.shape[3] // 2)
    wanted = apply(vae, x, encode)
    error = (apply(ht.tile(vae, band_rows=16), x, encode) - wanted) / wanted.std()
    assert ht.schedule(vae, x.shape, encode=encode).bands == 3
    assert error.abs().max() < TOLERANCE
    by_row, band = error.square().mean((0, 1, 3)).sqrt(), wanted.shape[2] // 3
    assert by_row[[band - 1, band, 2 * band - 1, 2 * band]].max() < 2 * by_row.median()
    assert error.unflatten(2, (3, band)).mean((3, 4)).abs().max() < TOLERANCE / 10


@halves
@pytest.mark.parametrize("scale", [2, 8])
@torch.no_grad()
def test_v2_leftover_bands_and_tiny_pictures(scale, encode):
    vae = shallow("kl_vae") if scale == 2 else build("kl_vae")
    for rows, columns in [(8, 8), (9, 23), (17, 3), (1, 1)]:
        x = input_for(vae, encode, rows, columns)
        wanted = apply(ht.untile(vae), x, encode)
        for band_rows in (4, 8):
            found = apply(ht.tile(vae, band_rows=band_rows), x, encode)
            assert found.shape[2:] == tuple(n * (1 if encode else scale) for n in (rows, columns))
            assert relative_error(found, wanted) < TOLERANCE


@pytest.mark.parametrize(("latent_frames", "frames"), [(1, 1), (2, 5), (3, 9), (17, 65)])
@torch.no_grad()
def test_v3_chunks_of_frames(latent_frames, frames):
    vae = build("wan_vae", z_dim=16)
    z = noise(1, 16, latent_frames, 8, 8)
    wanted, found = apply(vae, z, False), []
    for chunk in (1, 2, 5):
        found.append(apply(ht.tile(vae, band_rows=4, chunk_frames=chunk), z, False))
        assert ht.schedule(vae, z.shape).chunk_frames == min(chunk, latent_frames)
    assert found[0].shape == (1, 3, frames, 64, 64)
    assert relative_error(found[0], wanted) < TOLERANCE
    assert all(torch.equal(each, found[0]) for each in found)


@pytest.mark.parametrize("name", ["kl_vae", "wan_vae"])
@torch.no_grad()
def test_c3_an_encoder_pads_only_the_bottom_and_right(name):
    vae = build(name)
    x = input_for(vae, True, 6, 6)
    wanted = apply(vae, x, True)
    found = apply(ht.tile(vae, band_rows=2), x, True)
    for edge in (0, -1):
        assert relative_error(found[..., edge, :], wanted[..., edge, :]) < TOLERANCE
        assert relative_error(found[..., edge], wanted[..., edge]) < TOLERANCE


def on_a_mesh():
    group, spatials = ht.init(device=DEVICE), []
    for index, name in enumerate(FAMILIES * 2):
        vae, encode = shallow(name), index % 2 == 0
        x = input_for(vae, encode, 7 + index, 3, samples=1 + index // 2)
        wanted, alone = outcome(vae, x, encode), outcome(ht.tile(vae), x, encode)
        memory = least_memory(vae, x, encode, True, group=group) if index < 3 else None
        shared = outcome(ht.tile(vae, memory, group), x, encode)
        assert max(shared.errors(wanted)) < TOLERANCE
        assert torch.equal(shared.y, alone.y)
        spatials.append(ht.schedule(vae, x.shape, encode=encode).spatial)
    return spatials, [group.mesh("auto", batch)[1].size for batch in (1, 2, 3)]


@pytest.mark.parametrize(
    ("ranks", "sizes"), [(1, [1, 1, 1]), (2, [2, 1, 2]), (3, [3, 3, 1]), (4, [4, 2, 4])]
)
def test_ranks_match_diffusers_and_one_rank(ranks, sizes):
    for spatials, by_batch in run_ranks(ranks, on_a_mesh):
        assert by_batch == sizes
        assert spatials[:4] == [sizes[0], sizes[0], sizes[1], sizes[1]]
