"""Trains a small VAE on photographs for a few minutes, and draws docs/vae.png: one latent decoded
whole, by diffusers' tiling and by ht.tile. It needs halotile, diffusers and scikit-image, whose
sample photographs are in the public domain or under CC0."""

import argparse
import copy
import importlib
import math
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional

import halotile.torch as ht

TRAINING, SHOWN = ("astronaut", "chelsea", "coffee"), "rocket"
CROP, BATCH, SIDE, TILE = 64, 6, 384, 128
ERROR_GAIN, CAPTION, GAP = 4, 30, 6


def photograph(name: str) -> Tensor:
    pixels = getattr(importlib.import_module("skimage.data"), name)()
    return torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1


def between(low: int, high: int) -> int:
    return int(torch.randint(low, high + 1, ()))


def random_crop(photos: list[Tensor]) -> Tensor:
    """Of any size, and with its colours shuffled, since there are so few photographs."""
    photo = photos[between(0, len(photos) - 1)]
    height, width = photo.shape[2:]
    side = between(2 * CROP, min(height, width))
    top, left = between(0, height - side), between(0, width - side)
    crop = photo[:, torch.randperm(3), top : top + side, left : left + side]
    return functional.interpolate(crop, CROP, mode="area")


def train(steps: int) -> Any:
    vae: Any = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(32, 64, 64),
        norm_num_groups=16,
        sample_size=TILE,
    )
    ht.tile(vae)
    photos = [photograph(name) for name in TRAINING]
    optimizer = torch.optim.AdamW(vae.parameters(), lr=1e-3)
    rate = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 50) * math.cos(step / steps * math.pi / 2)
    )
    for step in range(steps):
        x = torch.cat([random_crop(photos) for _ in range(BATCH)])
        posterior = vae.encode(x).latent_dist
        loss = functional.l1_loss(vae.decode(posterior.sample()).sample, x)
        optimizer.zero_grad()
        (loss + 1e-6 * posterior.kl().mean()).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1)
        optimizer.step()
        rate.step()
        if step % 100 == 0:
            print(f"step {step}: L1 {loss.item():.3f}", flush=True)
    return ht.untile(vae)


def decode_three_ways(vae: Any) -> dict[str, Tensor]:
    vae.requires_grad_(False)
    photo = photograph(SHOWN)
    left = (photo.shape[3] - SIDE) // 2
    latents = vae.encode(photo[..., -SIDE:, left : left + SIDE]).latent_dist.mean
    theirs, ours = copy.deepcopy(vae), ht.tile(copy.deepcopy(vae), band_rows=8)
    theirs.enable_tiling()
    ways = {"whole": vae, "diffusers' tiling": theirs, "halotile": ours}
    return {title: each.decode(latents).sample[0] for title, each in ways.items()}


def draw(decoded: dict[str, Tensor]) -> Image.Image:
    sheet = Image.new("RGB", (3 * (SIDE + GAP) - GAP, 2 * (SIDE + CAPTION)), "white")
    pen, font, whole = ImageDraw.Draw(sheet), ImageFont.load_default(17), decoded["whole"]
    for column, (title, pixels) in enumerate(decoded.items()):
        error = float((pixels - whole).norm() / whole.norm())
        print(f"{title}: relative error {error:.2g}")
        rows = {
            title: (pixels + 1) / 2,
            f"relative error {error:.2g}; difference x {ERROR_GAIN}": ERROR_GAIN
            * (pixels - whole).abs()
            / 2,
        }
        for row, (caption, shades) in enumerate(rows.items()):
            left, top = column * (SIDE + GAP), row * (SIDE + CAPTION)
            pen.text((left + 2, top + 6), caption, "black", font)
            levels = (255 * shades.clamp(0, 1)).round().byte().permute(1, 2, 0)
            sheet.paste(Image.fromarray(levels.numpy()), (left, top + CAPTION))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "vae.png")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    draw(decode_three_ways(train(arguments.steps))).save(arguments.out, optimize=True)


if __name__ == "__main__":
    main()
