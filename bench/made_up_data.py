"""Pictures and caches for the trainer's benchmarks. Their values change no time."""

import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image

from bench.processes import output_of, with_package


def write_pictures(folder: Path, count: int, side: int) -> Path:
    folder.mkdir(parents=True)
    coarse = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)
    for index, levels in enumerate(coarse):
        Image.fromarray(levels).resize((side, side)).save(folder / f"{index}.jpg")
        (folder / f"{index}.txt").write_text(f"picture {index}")
    return folder


def make_cache(build: Path, pictures: Path, side: int, text: tuple[int, int]) -> Path:
    """With a VAE that has SD's shapes outside, and next to nothing inside."""
    vae, cache = pictures.with_name("vae"), pictures.with_name("cache")
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=2, **blocks).save_pretrained(vae)
    output_of(
        [*map(str, [build / "bin/halotile", "precompute", vae, pictures, cache, "--size", side])]
    )
    embed = [sys.executable, "-m", "bench.made_up_data", cache, *text]
    output_of([*map(str, embed)], with_package(build))
    return cache


def embed_at_random(cache: Path, tokens: int, width: int) -> None:
    import halotile.torch as ht

    texts = [*(each["caption"] for each in ht.Cache(cache / "latents").samples), ""]
    notes = {"captions": len(texts) - 1, "prompts": []}
    ht.precompute(
        lambda _: {"embedding": torch.randn(tokens, width)}, texts, cache / "text", notes=notes
    )


if __name__ == "__main__":
    embed_at_random(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
