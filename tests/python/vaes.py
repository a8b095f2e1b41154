"""Small VAEs of every structure, and their results with gradients."""

import re
from typing import NamedTuple

import pytest
import torch
from zoo import build, noise, relative_error

import halotile
import halotile.torch as ht

FAMILIES = ["kl_vae", "dc_ae", "wan_vae"]
TOLERANCE = 1e-4
# With as few blocks as each family has, for large pictures and for the simulator.
SHALLOW = {
    "kl_vae": {
        "block_out_channels": [8, 16],
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    },
    "dc_ae": {
        f"{half}_{key}": value
        for half in ("encoder", "decoder")
        for key, value in {
            "block_types": ["ResBlock", "EfficientViTBlock"],
            "block_out_channels": [8, 16],
            "layers_per_block": [1, 1],
            "qkv_multiscales": [[], [5]],
        }.items()
    },
    "wan_vae": {"dim_mult": [1, 2], "temperal_downsample": [True]},
}


class Outcome(NamedTuple):
    y: torch.Tensor
    dx: torch.Tensor
    gradients: dict[str, torch.Tensor]

    def errors(self, wanted):
        """Of y, dx, and the worst weight. One that the pass never reaches has no gradient."""
        assert self.y.shape == wanted.y.shape
        whole = torch.stack([each.double().norm() for each in wanted.gradients.values()]).norm()
        worst = max(
            (ours - (theirs := wanted.gradients.get(name, 0 * ours)).double()).norm()
            / max(theirs.double().norm(), 0.01 * whole)
            for name, ours in self.gradients.items()
        )
        assert wanted.gradients.keys() <= self.gradients.keys()
        return relative_error(self.y, wanted.y), relative_error(self.dx, wanted.dx), float(worst)


def apply(vae, x, encode):
    if not encode:
        return vae.decode(x).sample
    result = vae.encode(x)
    return result.latent if hasattr(result, "latent") else result.latent_dist.parameters


def outcome(vae, x, encode, input_gradient=True):
    x = x.clone().requires_grad_(input_gradient)
    vae.zero_grad()
    y = apply(vae, x, encode)
    y.backward(noise(*y.shape, seed=1).bfloat16().to(y))
    reached = {name: each.grad for name, each in vae.named_parameters() if each.grad is not None}
    return Outcome(y.detach(), x.grad if input_gradient else torch.zeros_like(x), reached)


def input_for(vae, encode, rows, columns, samples=1, frames=2):
    """The sizes are the latent's."""
    config = vae.config
    if "z_dim" not in config:
        widths = config.get("block_out_channels") or config.encoder_block_out_channels
        scale = 2 ** (len(widths) - 1) if encode else 1
        channels = config.in_channels if encode else config.latent_channels
        return noise(samples, channels, rows * scale, columns * scale)
    if not encode:
        return noise(samples, config.z_dim, frames, rows, columns)
    scale = 2 ** (len(config.dim_mult) - 1) * (config.patch_size or 1)
    # diffusers takes four frames at a time, whatever the model's own factor.
    return noise(samples, 3, 1 + 4 * (frames - 1), rows * scale, columns * scale)


def shallow(name):
    return build(name, **SHALLOW[name])


def least_memory(vae, x, encode=False, backward=False, input_gradient=True, **settings):
    ht.tile(vae, 1, **settings)
    with pytest.raises(halotile.OutOfMemory, match="the memory limit is 1 bytes") as refusal:
        ht.schedule(vae, x.shape, encode=encode, backward=backward, input_gradient=input_gradient)
    return int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
