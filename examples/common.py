"""What the example scripts share: their options, loading into shards, and seeded draws."""

import argparse
import importlib
import json
import random
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

import halotile.torch as ht

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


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


def _empty(folder: Path, part: str) -> Any:
    kind = class_of(folder, part)
    with ht.empty_parameters():
        model = kind.from_config(kind.load_config(folder / part))
    ht.patch(model)
    return model


def trainable(folder: Path, part: str, arguments: argparse.Namespace) -> Any:
    """In fp32. Each rank reads only its own part of the weights."""
    model = _empty(folder, part)
    if arguments.recompute:
        model.enable_gradient_checkpointing()
    dtype = DTYPES[arguments.precision]
    return ht.shard(model, strategy=arguments.strategy, compute_dtype=dtype, weights=folder / part)


def frozen(folder: Path, part: str, dtype: torch.dtype, offload: bool) -> Any:
    if part.startswith("text_encoder"):  # transformers may rename weights as it loads them
        model, weights = class_of(folder, part).from_pretrained(folder / part, dtype=dtype), None
    else:
        model, weights = torch.nn.Module.to(_empty(folder, part), dtype), folder / part
    return ht.shard(model.eval().requires_grad_(False), offload=offload, weights=weights)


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
