"""Tiny models with the structure of the real ones, and the device that tests run on."""

import json
import os
from pathlib import Path

import diffusers
import torch

from halotile._model_folders import randomise
from halotile.examples import example_inputs

CONFIGS = json.loads(Path(__file__).with_name("models.json").read_text())
SIDES = {"kl_vae": 24, "dc_ae": 32, "wan_vae": 16}
DEVICE = os.environ.get("HALOTILE_TEST_DEVICE", "cpu")
# PyTorch's fp32 is the reference.
torch.backends.cudnn.allow_tf32 = False


def build(name, **changes):
    torch.manual_seed(0)
    config = CONFIGS[name] | changes
    return randomise(getattr(diffusers, config["_class_name"]).from_config(config)).to(DEVICE)


def inputs_of(name, model, batch=2, side=None, seed=0):
    return example_inputs(model, batch, side or SIDES.get(name, 8), seed)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def relative_error(ours, wanted):
    return float(
        (ours.detach().double() - wanted.detach()).norm() / wanted.detach().norm().clamp_min(1e-30)
    )
