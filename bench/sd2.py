"""Steps of the whole Stable Diffusion 2 UNet at 256 pixels, with random weights, beside PyTorch."""

import json
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from diffusers import UNet2DConditionModel

from bench.made_up_data import make_cache, write_pictures
from bench.processes import KEEP_FREED_MEMORY, usual_variables, with_package
from bench.tables import print_header, print_row, ratio

RECIPE = Path(__file__).resolve().parent.parent / "examples" / "sd2.yaml"
STEPS, WARM_UP_STEPS, TOKENS = 5, 2, 77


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
    usual = usual_variables()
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
    theirs = [sys.executable, "-m", "bench.sd2", batch, device]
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


if __name__ == "__main__":  # the ways are any of NHWC, checkpointing, patch and compile
    step_in_pytorch(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
