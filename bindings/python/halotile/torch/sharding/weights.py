"""Reads a rank's part of a model's weights from safetensors files."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from halotile._abi import InvalidArgument
from halotile.torch._files import open_file
from halotile.torch.sharding.engine import Piece

LARGEST_INDEX = 64 << 20


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Models that are built in this block have their parameters on the meta device, and real
    buffers, since files leave out those that are computed."""

    def empty(module: nn.Module, name: str, parameter: Tensor) -> Tensor | None:
        is_plain = type(parameter) is nn.Parameter
        if not is_plain or parameter.is_meta:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(empty):
        yield


def _files_of_index(path: Path) -> list[Path]:
    try:
        if path.stat().st_size > LARGEST_INDEX:
            raise ValueError("it has over 64 MiB")
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.parent / name for name in sorted(names)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidArgument(f"cannot read {path} as an index of safetensors: {error!r}") from None


def find_files(path: Path) -> list[Path]:
    """Of a folder with several variants, such as fp16, the one without a name."""
    if not path.is_dir():
        return _files_of_index(path) if path.suffix == ".json" else [path]
    sets: dict[str, list[Path]] = {}
    for file in sorted(path.glob("[!.]*.safetensors")):
        sets.setdefault(re.sub(r"-\d+-of-\d+", "", file.stem), []).append(file)
    chosen = [name for name in sets if "." not in name] or list(sets)
    if len(chosen) != 1:
        raise InvalidArgument(
            f"weights is {path}, which has {' and '.join(chosen) or 'no safetensors'}; name one "
            "model's folder, file or index"
        )
    return sets[chosen[0]]


class Weights:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for each in find_files(self.path):
            with open_file(each) as file:
                for name in list(file.keys()):
                    if name in self._files:
                        raise InvalidArgument(
                            f"{name} is in both {self._files[name]} and {each}; name the index"
                        )
                    self._files[name] = each
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())

    # A file is opened for each tensor, so that its pages do not stay mapped.
    def whole(self, name: str) -> Tensor:
        with open_file(self._files[name]) as file:
            return file.get_tensor(name)

    def part(self, name: str, piece: Piece) -> Tensor:
        spec = piece.spec
        if spec.order[:1] != (0,) or piece.count == 0:
            return piece.own_part(self.whole(name)) if piece.count else piece.local
        row = spec.elements // spec.shape[0]
        first, end = piece.first // row, -(-(piece.first + piece.count) // row)
        with open_file(self._files[name]) as file:
            rows = file.get_slice(name)[first:end].permute(spec.order).reshape(-1)
        return rows[piece.first - first * row :][: piece.count].view(piece.local_shape)
