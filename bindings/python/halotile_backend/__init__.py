"""Tells torch.distributed of the backend "halotile". PyTorch calls this as it is imported, so it is
a package of its own, which loads nothing until a script asks for that backend."""

from importlib import import_module
from typing import Any


def _create(options: Any, _: object) -> Any:
    return import_module("halotile.torch.ranks.backend").create(options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(
            "halotile", _create, extended_api=True, devices=["cpu", "cuda"]
        )
