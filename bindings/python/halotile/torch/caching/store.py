"""One part of a cache: shards of tensors, and an index of the samples. docs/data.md has the format,
which the halotile program shares."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from halotile._abi import Error, InvalidArgument, Unsupported
from halotile.torch._files import open_file, replacing, write_atomically
from halotile.torch.caching.stamps import stamp_of

FORMAT, VERSION = "halotile cache", 1
INDEX = "index.jsonl"
LONGEST_LINE = 16 << 20
SHARD_NAME = re.compile(r"shard-[0-9a-f]{16}\.safetensors(\.partial)?")
MARK = ".halotile"  # in a folder whose contents halotile may replace
BARE = ""  # the field of a result that is one tensor


class CacheError(Error, OSError):
    """A cache could not be written, or is not whole."""


def _require_readable(path: Path, version: object) -> None:
    if str(version).isdecimal() and int(str(version)) > VERSION:
        raise Unsupported(
            f"{path} has version {version}, but this halotile reads up to {VERSION}; upgrade it"
        )


def shard_files(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if SHARD_NAME.fullmatch(name)]


class Shards:
    """The whole shards in a folder that have one maker. It logs those that are damaged."""

    def __init__(self, folder: Path, maker: str) -> None:
        self.folder, self.has_other_makers = folder, False
        self.places: dict[str, tuple[Path, list[str]]] = {}  # each entry's file and fields
        for path in shard_files(folder):
            if path.suffix == ".partial":
                continue
            try:
                with open_file(path) as file:
                    notes, names = file.metadata() or {}, file.keys()
            except InvalidArgument as error:
                logging.getLogger("halotile").warning("halotile: passing over a shard: %s", error)
                continue
            _require_readable(path, notes.get("version"))
            self.has_other_makers |= notes.get("maker") != maker
            for name in names if notes.get("maker") == maker else []:
                entry, _, field = name.partition("/")
                if (place := self.places.setdefault(entry, (path, [])))[0] == path:
                    place[1].append(field)

    def keep_only(self, entries: Iterable[str]) -> None:
        needed = {self.places[entry][0] for entry in entries}
        for path in shard_files(self.folder):
            if path not in needed:
                path.unlink()


def write_shard(folder: Path, maker: str, tensors: Mapping[str, Tensor]) -> None:
    from safetensors.torch import save

    path = folder / f"shard-{stamp_of([maker, *tensors])}.safetensors"
    notes = {"format": "pt", "version": str(VERSION), "maker": maker}
    with replacing(path) as partial:
        partial.write_bytes(save(dict(tensors), notes))


def write_index(folder: Path, maker: str, notes: object, samples: list[dict[str, str]]) -> None:
    header = {"format": FORMAT, "version": VERSION, "maker": maker, "samples": len(samples)}
    lines = [header | {"notes": notes}, *samples]
    write_atomically(folder / INDEX, "".join(json.dumps(line) + "\n" for line in lines))


def read_index(folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The header, and a line a sample."""
    path, lines = folder / INDEX, []
    try:
        with path.open("rb") as file:
            while line := file.readline(LONGEST_LINE + 1):
                if len(line) > LONGEST_LINE:
                    raise ValueError("a line has over 16 MiB, which is the limit")
                if line.strip():
                    lines.append(json.loads(line))
        header, *samples = lines
        if header["format"] != FORMAT:
            raise ValueError("it is not the index of a halotile cache")
        _require_readable(path, header["version"])
        if len(samples) != header["samples"]:
            raise ValueError(f"it has {len(samples)} samples, but should have {header['samples']}")
        if not all(
            isinstance(each, str) for each in (header["maker"], *(s["entry"] for s in samples))
        ):
            raise ValueError("a maker or an entry is not text")
    except Unsupported:
        raise
    except FileNotFoundError:
        raise CacheError(f"{path} is missing; finish the command that makes the cache") from None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CacheError(f"{path} cannot be read: {error!r}; make the cache again") from None
    return header, samples


class Cache:
    """What `ht.precompute` wrote in a folder: `cache[i]` is the result for sample i, on the CPU."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        header, self.samples = read_index(self.folder)
        self.notes: Any = header.get("notes")
        self.maker: str = header["maker"]
        self._places = Shards(self.folder, self.maker).places
        if missing := sum(each["entry"] not in self._places for each in self.samples):
            raise CacheError(
                f"{self.folder} lacks {missing} of its {len(self)} samples; run the command that "
                "made it again, which makes only those"
            )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        entry = self.samples[index]["entry"]
        path, fields = self._places[entry]
        with open_file(path) as file:
            tensors = {field: file.get_tensor(f"{entry}/{field}").clone() for field in fields}
        return tensors.get(BARE, tensors)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))
