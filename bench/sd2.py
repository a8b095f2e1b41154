"""Steps of the whole Stable Diffusion 2 UNet at 256 pixels beside PyTorch; and how start-up grows
with the data. The weights, pictures and embeddings are random, which changes no time."""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from diffusers import AutoencoderKL, UNet2DConditionModel
from PIL import Image

from bench.processes import KEEP_FREED_MEMORY, output_of, with_package
from bench.tables import print_header, print_row, ratio

RECIPE = Path(__file__).resolve().parent.parent / "examples" / "sd2.yaml"
STEPS, WARM_UP_STEPS, TOKENS = 5, 2, 77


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
    embed = [sys.executable, "-m", "bench.sd2", "embed", cache, *text]
    output_of([*map(str, embed)], with_package(build))
    return cache


def embed_at_random(cache: Path, tokens: int, width: int) -> None:
    import halotile.torch as ht

    texts = [*(each["caption"] for each in ht.Cache(cache / "latents").samples), ""]
    notes = {"captions": len(texts) - 1, "prompts": []}
    ht.precompute(
        lambda _: {"embedding": torch.randn(tokens, width)}, texts, cache / "text", notes=notes
    )


def step_in_pytorch(batch: int, device: str, ways: list[str]) -> None:
    """Prints a line a step, as metrics.jsonl has them."""
    layout = torch.channels_last if "NHWC" in ways else torch.contiguous_format
    torch.backends.cudnn.benchmark = True
    unet = UNet2DConditionModel.from_config(yaml.safe_load(RECIPE.read_text())["model"])
    unet.to(device, memory_format=layout)
    if "checkpointing" in ways:
        unet.enable_gradient_checkpointing()
    if "patch" in ways:
        import halotile.torch as ht

        ht.patch(unet)
    if "compile" in ways:
        unet.compile()
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-6, fused=True)
    latents = torch.randn(batch, 4, 32, 32, device=device)
    text = torch.randn(batch, TOKENS, 1024, device=device)
    for _ in range(STEPS):
        start = time.perf_counter()
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (batch,), device=device)
        noisy = (0.8 * latents + 0.6 * noise).to(memory_format=layout)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.mse_loss(unet(noisy, timesteps, text).sample, noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        rate = batch / (time.perf_counter() - start)
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_reserved() if device == "cuda" else on_host
        line = {"images_per_second": rate, "memory_mib": peak / 2**20}
        print(json.dumps(line), flush=True)


def follow(command: list[Any], log: Path, variables: dict[str, str]) -> tuple[float, float]:
    """The median rate and the peak memory. It ends the command once the log has enough steps."""
    log.parent.mkdir(exist_ok=True)
    usual = {key: value for key, value in os.environ.items() if key not in KEEP_FREED_MEMORY}
    errors = log.parent.with_suffix(".errors")
    with (
        log.open("w") as output,
        errors.open("w") as said,
        subprocess.Popen(
            [*map(str, command)], stdout=output, stderr=said, env=usual | variables
        ) as process,
    ):
        while process.poll() is None and log.read_text().count("\n") < STEPS:
            time.sleep(0.2)
        process.kill()
    if log.read_text().count("\n") < STEPS:
        raise SystemExit(f"{command} failed:\n{errors.read_text()}")
    lines = [json.loads(line) for line in log.read_text().splitlines()[WARM_UP_STEPS:STEPS]]
    shutil.rmtree(log.parent)
    rate = statistics.median(line["images_per_second"] for line in lines)
    return rate, lines[-1]["memory_mib"]


def compare(build: Path, scratch: Path, device: str, compiles: bool) -> None:
    batch, precision = (32, "bf16") if device == "cuda" else (4, "fp32")
    cache = make_cache(build, write_pictures(scratch / "pictures", 8, 256), 256, (TOKENS, 1024))
    log = scratch / "out" / "metrics.jsonl"
    keys = {"data": cache, "out": log.parent, "batch": batch, "microbatch": batch, "device": device}
    keys |= {"precision": precision, "ema_decay": 0, "save_every": 0, "sample_rows": 0}
    ours = [build / "bin/halotile", "train", RECIPE, *(f"{k}={v}" for k, v in keys.items())]
    theirs = [sys.executable, "-m", "bench.sd2", "pytorch", batch, device]
    variables = with_package(build) | KEEP_FREED_MEMORY
    rows = {
        "halotile": follow(ours, log, {}),
        "halotile, checkpointing": follow([*ours, "gradient_checkpointing=true"], log, {}),
        "ht.patch, NHWC": follow([*theirs, "patch", "NHWC"], log, variables),
        "PyTorch eager, NCHW": follow(theirs, log, variables),
        "PyTorch eager, NHWC": follow([*theirs, "NHWC"], log, variables),
        "PyTorch eager, checkpointing": follow([*theirs, "checkpointing"], log, variables),
    }
    if compiles:
        rows["torch.compile"] = follow([*theirs, "compile"], log, variables)
    best = max(rate for name, (rate, _) in rows.items() if name.startswith("PyTorch"))
    compiled = rows["torch.compile"][0] if compiles else None
    title = f"SD 2 at 256 pixels, batch {batch}, {precision}"
    print_header(title, "Images/s", "Speed-up", "Over torch.compile", "Peak MiB")
    for name, (rate, peak) in rows.items():
        print_row(name, f"{rate:.3g}", ratio(rate, best), ratio(rate, compiled), f"{peak:.0f}")


def measure_start_up(build: Path, scratch: Path) -> None:
    """A whole run of one step, with a model so small that only the data counts."""
    model: dict[str, Any] = {"block_out_channels": [8], "norm_num_groups": 2, "layers_per_block": 1}
    model |= {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "sample_size": 8,
    }
    print_header(
        "Start-up, pictures", "JPEGs of 256 pixels, s", "Peak MiB", "Their cache, s", "Peak MiB"
    )
    for count in (200, 2000, 20000):
        pictures = write_pictures(scratch / str(count) / "pictures", count, 256)
        cache, cells = make_cache(build, pictures, 16, (2, 8)), []
        for data, more in ((pictures, {}), (cache, {"cross_attention_dim": 8})):
            config: dict[str, Any] = {
                "model": model | more,
                "data": str(data),
                "out": str(out := scratch / "out"),
            }
            config |= {"steps": 1, "batch": 1, "sample_rows": 0, "device": "cpu"}
            (scratch / "config.yaml").write_text(yaml.safe_dump(config))
            seconds = []
            for _ in range(3):
                shutil.rmtree(out, ignore_errors=True)
                start = time.perf_counter()
                output_of([str(build / "bin/halotile"), "train", str(scratch / "config.yaml")])
                seconds.append(time.perf_counter() - start)
            peak = json.loads((out / "metrics.jsonl").read_text())["memory_mib"]
            cells += [f"{statistics.median(seconds):.2f}", f"{peak:.0f}"]
        print_row(f"{count:,}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description="The other processes of this benchmark.")
    commands = parser.add_subparsers(dest="command", required=True)
    embed, pytorch = commands.add_parser("embed"), commands.add_parser("pytorch")
    for name, kind in (("cache", Path), ("tokens", int), ("width", int)):
        embed.add_argument(name, type=kind)
    pytorch.add_argument("batch", type=int)
    pytorch.add_argument("device")
    pytorch.add_argument("ways", nargs="*", help="any of NHWC, checkpointing, patch and compile")
    options = vars(parser.parse_args())
    (embed_at_random if options.pop("command") == "embed" else step_in_pytorch)(**options)


if __name__ == "__main__":
    main()
