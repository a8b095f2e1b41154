"""What checkpoints, caches and weights need of files."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halotile._abi import InvalidArgument


def open_file(path: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidArgument(f"cannot read {path} as safetensors: {error}") from None


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the path's place once it is whole and on the disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    flush(path.parent)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text)


def fingerprint(path: Path) -> dict[str, int]:
    crc32 = size = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc32, size = zlib.crc32(block, crc32), size + len(block)
    return {"bytes": size, "crc32": crc32}
