"""Decodes a Wan video over several ranks, in bounded memory, with the bits that one rank gives.

torchrun --nproc-per-node 4 examples/wan_video.py --model Wan2.1/vae --latents clip.safetensors

Without --model it has random weights, and without --latents it decodes noise. Any rank count and
any size will do: the rows need not divide.
"""

import argparse
import time
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

import halotile.torch as ht


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a diffusers AutoencoderKLWan folder")
    parser.add_argument("--latents", help="a safetensors file with the tensor latents, unscaled")
    parser.add_argument("--size", default="832x480", help="of the noise, in pixels")
    parser.add_argument("--frames", type=int, default=17, help="of the noise")
    parser.add_argument("--memory", default="8GiB", help="for each rank, beyond the weights")
    parser.add_argument("--out", default="video.png", help="an animated .png, .webp or .gif")
    return parser.parse_args()


def noise_for(config: Any, size: str, frames: int) -> Tensor:
    width, height = map(int, size.split("x"))
    scale, time_scale = config.scale_factor_spatial, config.scale_factor_temporal
    if width % scale or height % scale or frames % time_scale != 1:
        raise SystemExit(
            f"--size must be in multiples of {scale}, and --frames 1 more than one of {time_scale}"
        )
    return torch.randn(1, config.z_dim, 1 + frames // time_scale, height // scale, width // scale)


def save(video: Tensor, path: str) -> None:
    levels = ((video.float() + 1) * 127.5).round().byte().permute(1, 2, 3, 0)
    first, *rest = (Image.fromarray(frame.numpy()) for frame in levels)
    first.save(path, save_all=True, append_images=rest, duration=1000 // 16, loop=0)


def main() -> None:
    arguments, group = read_arguments(), ht.init()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)  # all ranks need the same weights and the same latents
    kind: Any = AutoencoderKLWan
    vae = kind.from_pretrained(arguments.model) if arguments.model else kind()
    latents = (
        load_file(arguments.latents)["latents"]
        if arguments.latents
        else noise_for(vae.config, arguments.size, arguments.frames)
    )

    def show(done: float) -> None:
        if group.rank == 0:
            print(f"\rdecoding: {done:.0%}", end="", flush=True)

    dtype = torch.float32 if group.device.type == "cpu" else torch.bfloat16
    ht.tile(vae.to(group.device, dtype), arguments.memory, group, progress=show)
    plan, start = ht.schedule(vae, latents.shape), time.monotonic()
    # Latents on the host give pixels on the host, so a long video takes no room on the cards.
    video = vae.decode(latents).sample
    if group.rank == 0:
        print(
            f"\n{list(video.shape)} in {time.monotonic() - start:.1f} s on {group.size} ranks; "
            f"rank 0 took {plan.memory >> 20} MiB and spilled {plan.spilled >> 20} MiB"
        )
        save(video[0], arguments.out)


if __name__ == "__main__":
    main()
