"""Short names that stand for a value's content, on any machine."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from halotile._abi import InvalidArgument
from halotile.torch._files import fingerprint

DEEPEST = 32


def _files(path: Path, depth: int) -> Iterator[bytes]:
    if depth > DEEPEST:
        raise InvalidArgument(f"{path} lies over {DEEPEST} deep; does a link lead in a circle?")
    if path.is_file():
        yield str(fingerprint(path)).encode()
    elif not path.is_dir():
        raise InvalidArgument(f"{path} is no file or folder, but a Path stands for its content")
    for each in sorted(path.glob("[!.]*")) if path.is_dir() else []:
        yield os.fsencode(each.name)
        yield from _files(each, depth + 1)


def _pieces(value: Any, depth: int, names_paths: bool) -> Iterator[bytes]:
    if depth > DEEPEST:
        raise InvalidArgument(f"a value nests over {DEEPEST} deep, which is the limit; give keys")
    if value is None or isinstance(value, bool | int | float | torch.dtype):
        yield repr(value).encode()
    elif isinstance(value, str):
        yield b"text " + value.encode(errors="surrogatepass")
    elif isinstance(value, bytes):
        yield b"bytes " + value
    elif isinstance(value, Path):
        yield b"path " + (os.fsencode(value) if names_paths else b"")
        yield from _files(value, 0)
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype} {list(value.shape)}".encode()
        dense = value.detach().cpu().contiguous().view(-1)
        yield dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
    elif isinstance(value, Mapping):
        yield from _pieces(
            sorted(value.items(), key=lambda item: repr(item[0])), depth + 1, names_paths
        )
    elif isinstance(value, list | tuple):
        yield f"list of {len(value)}".encode()
        for each in value:
            yield from _pieces(each, depth + 1, names_paths)
    elif dataclasses.is_dataclass(value):
        fields = [getattr(value, each.name) for each in dataclasses.fields(value)]
        yield from _pieces(fields, depth + 1, names_paths)
    elif hasattr(value, "getpalette"):  # a Pillow picture
        yield repr([value.mode, value.size, value.getpalette(None)]).encode()
        yield repr([value.info.get(key) for key in ("transparency", "exif")]).encode()
        yield value.tobytes()
    elif (array := getattr(value, "__array_interface__", None)) and array["typestr"] != "|O":
        yield f"{array['typestr']} {array['shape']}".encode()
        yield value.tobytes()
    else:
        raise InvalidArgument(
            f"the content of a {type(value).__name__} cannot be told from another's; use text, "
            "numbers, Paths, tensors, arrays, and lists and dicts of them, or give keys"
        )


def stamp_of(value: Any, names_paths: bool = False) -> str:
    """16 hexadecimal digits. A Path stands for its content, and if asked, for itself too."""
    digest = hashlib.blake2b(digest_size=8)
    for piece in _pieces(value, 0, names_paths):
        digest.update(len(piece).to_bytes(8, "little"))
        digest.update(piece)
    return digest.hexdigest()
