"""Finds and builds diffusers models for the commands, which end on a bad path."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch

from halotile.examples import FAMILIES

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MOST_CONFIG_BYTES = 1 << 20


def read_config(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MOST_CONFIG_BYTES:
            sys.exit(f"{path} has over 1 MiB, so it is not a model's config.json")
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        sys.exit(f"cannot read {path}: {error}; MODEL is a diffusers folder, or a config.json")
    return config if isinstance(config, dict) else {}


def configs_in(path: Path) -> list[Path]:
    is_pipeline = (path / "model_index.json").exists()
    found = (
        sorted(path.glob("*/config.json"))
        if is_pipeline
        else [path / "config.json" if path.is_dir() else path]
    )
    names = [str(read_config(each).get("_class_name")) for each in found]
    if not FAMILIES.keys() & names:
        sys.exit(
            f"the _class_name in {path} is {', '.join(names) or 'missing'}, but inputs can be "
            f"made only for {', '.join(FAMILIES)}"
        )
    return [each for each, name in zip(found, names, strict=True) if name in FAMILIES]


def randomise(model: Any) -> Any:
    """Layers that start at exactly 0 or 1 would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        sys.exit(f"this needs {name}; install it with pip")


def load(config_path: Path, with_weights: bool) -> Any:
    config = read_config(config_path)
    kind = getattr(package("diffusers"), config["_class_name"])
    files = [each.name.split(".") for each in config_path.parent.glob("diffusion_pytorch_model*")]
    if not with_weights or not files:
        print("with random weights")
        torch.manual_seed(0)
        return randomise(kind.from_config(config))
    shortest = min(files, key=len)
    variant = shortest[1].partition("-")[0] if len(shortest) == 3 else None
    return kind.from_pretrained(config_path.parent, variant=variant).float()
