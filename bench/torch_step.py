"""A config's training step in PyTorch. Prints its rates and start-up memory as JSON."""

import argparse
import gzip
import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from diffusers import DDPMScheduler, UNet2DModel

from bench.processes import resident_mib

FORMATS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}


def read_idx(path: Path, header_bytes: int) -> torch.Tensor:
    values = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
    return torch.from_numpy(values.copy())


def train(
    config: dict[str, Any],
    steps: int,
    memory_format: torch.memory_format,
    device: str,
    compiles: bool,
) -> list[float]:
    data, batch, side = Path(config["data"]), config["batch"], config["model"]["sample_size"]
    pictures = read_idx(data / "train-images-idx3-ubyte.gz", 16).view(-1, 1, side, side)
    classes = read_idx(data / "train-labels-idx1-ubyte.gz", 8).long()
    pictures, classes = pictures.to(device), classes.to(device)
    torch.backends.cudnn.benchmark = True
    precision = torch.autocast(device, torch.bfloat16, enabled=config.get("precision") == "bf16")
    unet = UNet2DModel(**config["model"]).to(device, memory_format=memory_format)
    if compiles:
        unet.compile()
    scheduler = DDPMScheduler(beta_schedule=config["beta_schedule"])
    optimizer = torch.optim.AdamW(
        unet.parameters(), 0.0, weight_decay=config["weight_decay"], fused=True
    )

    rates = []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        chosen = torch.randint(len(pictures), (batch,), device=device)
        clean = pictures[chosen] / 127.5 - 1
        dropped = torch.rand(batch, device=device) < config["label_dropout"]
        labels = classes[chosen].masked_fill(dropped, config["model"]["num_class_embeds"] - 1)
        noise, timesteps = torch.randn_like(clean), torch.randint(1000, (batch,), device=device)
        noisy = scheduler.add_noise(clean, noise, timesteps).to(memory_format=memory_format)
        target = scheduler.get_velocity(clean, noise, timesteps)
        with precision:
            loss = torch.nn.functional.mse_loss(unet(noisy, timesteps, labels).sample, target)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), config["max_grad_norm"], foreach=True)
        optimizer.param_groups[0]["lr"] = float(config["lr"]) * min(
            1, step / config["warmup_steps"]
        )
        optimizer.step()
        loss.item()  # waits for the step, as halotile does
        rates.append(batch / (time.perf_counter() - start))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--data", help="in place of the config's")
    arguments = parser.parse_args()
    config = yaml.safe_load(arguments.config.read_text())
    config["data"] = arguments.data or config["data"]
    imported = resident_mib(os.getpid())
    rates = train(
        config, arguments.steps, FORMATS[arguments.format], arguments.device, arguments.compile
    )
    print(json.dumps({"images_per_second": rates, "imported_mib": imported}))


if __name__ == "__main__":
    main()
