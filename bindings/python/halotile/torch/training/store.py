"""A checkpoint's files. docs/sharding.md describes the format."""

import json
import math
import os
import re
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halotile._abi import Error, InvalidArgument, Unsupported
from halotile.torch._files import fingerprint, open_file, write_atomically

FORMAT, VERSION = "halotile sharded checkpoint", 1
MANIFEST = "manifest.json"
LARGEST_MANIFEST = 256 << 20
FILE_NAME = re.compile(r"rank-\d+-[0-9a-f]+\.safetensors")


class CheckpointError(Error, OSError):
    """A checkpoint could not be written, or is not whole."""


def step_folder(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06}"


def steps_in(folder: Path) -> list[int]:
    """Newest first, whole or not."""
    names = os.listdir(folder) if folder.exists() else []
    steps = {int(name[5:]): name for name in names if re.fullmatch(r"step-[0-9]{6,18}", name)}
    return sorted(steps, reverse=True)


def _crc32_of(contents: dict[str, Any]) -> int:
    """Of the values, so that a tool may lay the text out again."""
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    contents = {"format": FORMAT, "version": VERSION, **contents}
    write_atomically(folder / MANIFEST, json.dumps({**contents, "crc32": _crc32_of(contents)}))


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / MANIFEST
        try:
            if path.stat().st_size > LARGEST_MANIFEST:
                raise ValueError("it has over 256 MiB")
            contents = json.loads(path.read_bytes())
            if not isinstance(contents, dict):
                raise ValueError("it is no JSON object")
        except FileNotFoundError:
            raise CheckpointError(f"{path} is missing") from None
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} cannot be read: {error}") from None
        if contents.get("format") != FORMAT:
            raise InvalidArgument(f"{path} was not written by ht.save; choose another folder")
        if isinstance(version := contents.get("version"), int) and version > VERSION:
            raise Unsupported(
                f"{path} has version {version}, but this halotile reads up to {VERSION}; upgrade it"
            )
        if contents.pop("crc32", None) != _crc32_of(contents):
            raise CheckpointError(f"{path} does not match its checksum")
        self.step: int = contents["step"]
        self.files: list[dict[str, Any]] = contents["files"]
        self.arrays: dict[str, Any] = contents["arrays"]
        self.things: dict[str, Any] = contents["things"]
        if not all(FILE_NAME.fullmatch(each["name"]) for each in self.files):
            raise CheckpointError(f"{path} names a file that is no part of a checkpoint")

    def verify(self, share: slice = slice(None)) -> None:
        for entry in self.files[share]:
            path = self.folder / entry["name"]
            try:
                found = fingerprint(path)
            except FileNotFoundError:
                raise CheckpointError(f"{path} is missing") from None
            except OSError as error:
                raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
            if found["bytes"] != entry["bytes"]:
                raise CheckpointError(f"{path} has {found['bytes']} bytes of {entry['bytes']}")
            if found["crc32"] != entry["crc32"]:
                raise CheckpointError(f"{path} does not match its checksum")

    def read_range(self, key: str, first: int, count: int) -> Tensor:
        """Of the array's elements, in the order that it was saved in."""
        array = self.arrays[key]
        result = torch.empty(count, dtype=dtype_named(array["dtype"]), device="cpu")
        for file_index, start, length in array["parts"]:
            low, high = max(first, start), min(first + count, start + length)
            if low < high:
                with open_file(self.folder / self.files[file_index]["name"]) as file:
                    result[low - first : high - first] = file.get_slice(key)[
                        low - start : high - start
                    ]
        return result

    def read_whole(self, key: str) -> Tensor:
        shape, order = self.arrays[key]["shape"], self.arrays[key]["order"]
        flat = self.read_range(key, 0, math.prod(shape))
        back = sorted(range(len(order)), key=order.__getitem__)
        return flat.view([shape[dim] for dim in order]).permute(back)
