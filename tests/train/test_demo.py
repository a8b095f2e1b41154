"""The demo learns what the same recipe learns in PyTorch."""

import gzip
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import yaml
from diffusers import DDPMPipeline
from PIL import Image
from support import DEMO, halotile

DATA = Path(yaml.safe_load(DEMO.read_text())["data"])
SIDE, ZOOM, GAP = 28, 3, 2


def held_out_set():
    def read(name, header):
        return np.frombuffer(gzip.decompress((DATA / name).read_bytes()), np.uint8, offset=header)

    pictures = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, SIDE, SIDE)
    labels = read("t10k-labels-idx1-ubyte.gz", 8)
    return torch.tensor(pictures) / 127.5 - 1, torch.tensor(labels).long()


def loss_in_diffusers(model, pictures, labels):
    pipeline = DDPMPipeline.from_pretrained(model, low_cpu_mem_usage=False)
    torch.manual_seed(0)
    noise = torch.randn_like(pictures)
    timesteps = torch.randperm(len(pictures)) * 1000 // len(pictures)
    noisy = pipeline.scheduler.add_noise(pictures, noise, timesteps)
    with torch.no_grad():
        pieces = zip(noisy.split(64), timesteps.split(64), labels.split(64), strict=True)
        prediction = torch.cat([pipeline.unet(*piece).sample for piece in pieces])
    target = pipeline.scheduler.get_velocity(pictures, noise, timesteps)
    return float(torch.nn.functional.mse_loss(prediction, target))


def share_that_look_like_their_column(grid, pictures, labels):
    """By the label of the nearest real picture."""
    pixels = torch.tensor(np.array(Image.open(grid)))[GAP:, GAP:] / 127.5 - 1
    cell = SIDE * ZOOM + GAP
    cells = pixels.view(8, cell, 10, cell)[:, :-GAP:ZOOM, :, :-GAP:ZOOM].transpose(1, 2)
    nearest = torch.cdist(cells.reshape(80, -1), pictures.flatten(1)).argmin(dim=1)
    return float((labels[nearest] == torch.arange(80) % 10).float().mean())


# The targets are PyTorch's. Seeds and the choice of noise move them by about 2%.
@pytest.mark.parametrize(
    ("steps", "target", "least_share"),
    [
        pytest.param(150, 0.216, 0.3, marks=pytest.mark.slow),
        pytest.param(600, 0.167, 0.7, marks=pytest.mark.full),
    ],
)
def test_the_recipe_reaches_pytorchs_loss(tmp_path, steps, target, least_share):
    halotile("train", DEMO, f"out={tmp_path}", f"steps={steps}", "max_minutes=0", timeout=1800)
    pictures, labels = held_out_set()
    reported = json.loads((tmp_path / "evaluation.jsonl").read_text())["loss"]
    assert reported < 1.02 * target
    recomputed = loss_in_diffusers(tmp_path / "model", pictures[:1024], labels[:1024])
    assert recomputed == pytest.approx(reported, rel=0.04)

    grid = tmp_path / "samples" / f"step-{steps:06}.png"
    assert share_that_look_like_their_column(grid, pictures, labels) > least_share
    curves = ElementTree.parse(tmp_path / "loss.svg").findall("{*}polyline")
    assert [len(curve.get("points").split()) for curve in curves] == [steps, steps]
