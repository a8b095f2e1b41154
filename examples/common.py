"""What the example scripts share: options, loading into shards, pictures, draws and the loop."""

import argparse
import importlib
import json
import random
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

import halotile.torch as ht

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
PICTURES = (".jpg", ".jpeg", ".png", ".webp")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text}, but must be 1 or more")
    return int(text)


def pipeline_folder(text: str) -> Path:
    if not (Path(text) / "model_index.json").exists():
        raise argparse.ArgumentTypeError(
            f"{text} has no model_index.json; fetch a pipeline with `hf download NAME --local-dir`"
        )
    return Path(text)


def options(description: str | None, lr: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=pipeline_folder, required=True)
    parser.add_argument("--out", type=Path, required=True, help="run again to resume")
    parser.add_argument("--pixels", type=positive, default=1024, help="a picture's side")
    parser.add_argument("--steps", type=positive, default=1000)
    parser.add_argument("--microbatches", type=positive, default=4, help="a step, over all ranks")
    parser.add_argument("--microbatch", type=positive, default=1, help="pictures in each")
    parser.add_argument("--lr", type=float, default=lr)
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--strategy", choices=("all", "gradients", "none"), default="all")
    parser.add_argument("--recompute", action="store_true", help="gradient checkpointing")
    parser.add_argument("--save-every", type=positive, default=250)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def class_of(folder: Path, part: str) -> Any:
    package, name = json.loads((folder / "model_index.json").read_bytes())[part]
    if package not in ("diffusers", "transformers"):
        raise SystemExit(f"{part} is from {package}, but must be from diffusers or transformers")
    return getattr(importlib.import_module(package), name)


def _empty(kind: Any, folder: Path) -> Any:
    with ht.empty_parameters():
        model = kind.from_config(kind.load_config(folder))
    ht.patch(model)
    return model


def trainable(folder: Path, part: str, arguments: argparse.Namespace, kind: Any = None) -> Any:
    """In fp32. Each rank reads only its own part of the weights."""
    model = _empty(kind or class_of(folder, part), folder / part)
    if arguments.recompute:
        model.enable_gradient_checkpointing()
    dtype = DTYPES[arguments.precision]
    return ht.shard(model, strategy=arguments.strategy, compute_dtype=dtype, weights=folder / part)


def frozen(folder: Path, part: str, dtype: torch.dtype, offload: bool) -> Any:
    if part.startswith("text_encoder"):  # transformers may rename weights as it loads them
        model, weights = class_of(folder, part).from_pretrained(folder / part, dtype=dtype), None
    else:
        weights = folder / part
        model = torch.nn.Module.to(_empty(class_of(folder, part), weights), dtype)
    return ht.shard(model.eval().requires_grad_(False), offload=offload, weights=weights)


def find_pictures(folder: Path) -> list[Path]:
    paths = sorted(each for each in folder.rglob("[!.]*") if each.suffix.lower() in PICTURES)
    if not paths:
        raise SystemExit(f"--data is {folder}, which has no {', '.join(PICTURES)} file")
    for each in paths:
        if not each.with_suffix(".txt").exists():
            raise SystemExit(f"{each} has no caption; write it in {each.with_suffix('.txt')}")
        read_caption(each)
    return paths


def read_picture(path: Path, side: int) -> torch.Tensor:
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
    if picture.mode.startswith("I"):  # 16 bits, as depth maps have, which Pillow would clip
        picture = Image.fromarray((np.array(picture) / 257).round().astype(np.uint8))
    white = Image.new("RGBA", picture.size, "white")
    picture = ImageOps.fit(
        Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB"), (side, side)
    )
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 127.5 - 1


def read_caption(picture: Path) -> str:
    try:
        return (path := picture.with_suffix(".txt")).read_text("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not in UTF-8; save it as that") from None


@lru_cache(2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


def draw(
    arguments: argparse.Namespace, count: int, number: int
) -> tuple[list[int], torch.Generator]:
    """The examples of the run's microbatch of that number, and a generator for its noise. Neither
    depends on the rank, so nor does the result."""
    places = range(number * arguments.microbatch, (number + 1) * arguments.microbatch)
    examples = [_order(count, arguments.seed, each // count)[each % count] for each in places]
    seed = random.Random(f"noise {arguments.seed} {number}").getrandbits(63)
    return examples, torch.Generator().manual_seed(seed)


def train(
    arguments: argparse.Namespace,
    model: Any,
    optimizer: Any,
    loss_of: Callable[[int], torch.Tensor],
    ema: ht.EMA | None = None,
) -> None:
    """Goes on from the latest checkpoint. `loss_of` takes a microbatch's number in the run."""
    group, state = ht.init(), [model, optimizer, *([ema] if ema else [])]
    checkpoints, total = arguments.out / "checkpoints", arguments.microbatches
    done = ht.load(checkpoints, *state, missing_ok=True)
    for step in range(done + 1, arguments.steps + 1):
        losses = torch.zeros(total, device=group.device)
        with ht.microbatches(model, total) as own:
            for index in own:
                loss = loss_of((step - 1) * total + index)
                loss.backward()
                losses[index] = loss.detach()
        norm = ht.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if ema:
            ema.update()
        group.all_reduce(losses)
        if group.rank == 0:
            print(f"step {step}: loss {losses.mean():.5f}, gradient norm {norm:.4f}", flush=True)
        if step % arguments.save_every == 0 or step == arguments.steps:
            ht.save(checkpoints, *state, step=step)
