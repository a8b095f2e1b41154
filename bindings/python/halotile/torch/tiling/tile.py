"""`ht.tile`: takes over the two methods that a diffusers VAE's encode and decode call."""

import numbers
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from halotile._abi import InvalidArgument, Unsupported
from halotile._sizes import parse_size
from halotile._vae import Reporter
from halotile.torch.ranks.group import Group
from halotile.torch.tiling.engine import Differentiable, Engine, Pass, Problem, Settings
from halotile.torch.tiling.model import FLOATS, read_model, weights_of

Vae = TypeVar("Vae", bound=nn.Module)

LARGEST = 2**62


@dataclass(frozen=True)
class Schedule:
    """What one call takes on this rank."""

    memory: int  # bytes, besides the weights, the input and the results
    spilled: int  # bytes
    bands: int  # of its share of a picture
    chunk_frames: int
    spatial: int
    multiply_adds: float


class _Tiling:
    """A copy of the VAE gets a tiling of its own. A pickled one leaves its group and its progress
    callback behind, which changes no result."""

    def __init__(self, vae: Any, settings: Settings) -> None:
        # Weakly, so that `del vae` frees its weights at once.
        self._vae, self.settings = weakref.ref(vae), settings
        self._engine: Engine | None = None

    @property
    def vae(self) -> Any:
        return self._vae()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tiling, (self.vae, replace(self.settings, group=None, spatial=0, progress=None))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Tiling":
        return _Tiling(memo.get(id(self.vae), self.vae), self.settings)

    @property
    def engine(self) -> Engine:
        self._engine = self._engine or Engine(read_model(self.vae), self.settings)
        return self._engine

    def weights(self, encodes: bool) -> list[Tensor]:
        return weights_of(self.vae, self.engine.names[encodes], encodes)

    def problem(
        self, encodes: bool, shape: Sequence[int], weights: list[Tensor], input_gradient: bool
    ) -> Problem:
        return Problem(
            encodes,
            tuple(shape),
            weights[0].device,
            self.settings.dtype or _usual_dtype(weights[0]),
            input_gradient and torch.is_grad_enabled(),
            tuple(each.requires_grad and torch.is_grad_enabled() for each in weights),
        )

    def run(self, encodes: bool, x: Tensor) -> Tensor:
        weights, name = self.weights(encodes), "x" if encodes else "z"
        if x.dtype not in FLOATS:
            raise Unsupported(f"{name} is {x.dtype}, but must be float32, bfloat16 or float16")
        if x.device != weights[0].device:
            if x.device.type != "cpu":
                raise InvalidArgument(
                    f"{name} is on {x.device}, but the VAE is on {weights[0].device}; move it there"
                )
            x = x.contiguous()
        problem = self.problem(encodes, x.shape, weights, x.requires_grad)
        call = Pass(self.engine, problem, _usual_dtype(weights[0]))
        result: Tensor = Differentiable.apply(call, x, *weights)
        return result

    def encode(self, x: Tensor) -> Tensor:
        return _eagerly(self, True, x)

    def decode(self, z: Tensor, return_dict: bool = True) -> Any:
        from diffusers.models.autoencoders import AutoencoderDC, vae

        pixels = _eagerly(self, False, z)
        if isinstance(self.vae, AutoencoderDC):
            return pixels
        return vae.DecoderOutput(sample=pixels) if return_dict else (pixels,)


def _eagerly(tiling: _Tiling, encodes: bool, x: Tensor) -> Tensor:
    is_traced = torch.compiler.is_compiling()
    result: Tensor = (torch.compiler.disable(_Tiling.run) if is_traced else _Tiling.run)(
        tiling, encodes, x
    )
    return result


def _usual_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else weight.dtype


def _count(name: str, value: object, instead: object = None) -> int:
    if value == instead:
        return 0
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not 1 <= int(value) < 2**31
    ):
        raise InvalidArgument(f"{name} is {value!r}, but must be 1 or more, or {instead!r}")
    return int(value)


def _size(name: str, value: int | str | None) -> int:
    if value is None:
        return 0
    if (size := parse_size(name, value)) == 0:
        raise InvalidArgument(f"{name} is {value!r}, but must be a byte or more, or None")
    return min(size, LARGEST)


def _place_to_spill(spill: bool | str | os.PathLike[str]) -> bool | Path:
    if isinstance(spill, bool):
        return spill
    if not isinstance(spill, str | os.PathLike) or not Path(spill).expanduser().is_dir():
        raise InvalidArgument(f"spill is {spill!r}, but must be True, False or an existing folder")
    return Path(spill).expanduser().resolve()


def tile(
    vae: Vae,
    memory: int | str | None = None,
    group: Group | None = None,
    band_rows: int | None = None,
    *,
    chunk_frames: int | None = None,
    spatial: int | str = "auto",
    spill: bool | str | os.PathLike[str] = True,
    spill_limit: int | str | None = None,
    dtype: torch.dtype | None = None,
    progress: Reporter | None = None,
) -> Vae:
    """Makes `encode` and `decode` exact in bounded memory, with backward, in place.

    `memory` is each rank's limit, beyond the weights, the input and the results. What does not fit
    is computed again, or spilled: from a GPU to pinned memory and from the CPU to a temporary file;
    or to a file in the folder `spill`. The ranks of `group` pass the same input, and each gets the
    whole result; `spatial` of them share each sample. `dtype` is that of the computation.
    `progress` is called with the share that is done, and cancels the call by returning False.
    """
    if group is not None and not isinstance(group, Group):
        raise InvalidArgument(f"group is a {type(group).__name__}, but must come from ht.init()")
    if dtype is not None and dtype not in FLOATS:
        raise InvalidArgument(f"dtype is {dtype!r}, but must be one of {FLOATS}")
    if progress is not None and not callable(progress):
        raise InvalidArgument(f"progress is {progress!r}, but must be a function of one number")
    settings = Settings(
        _size("memory", memory),
        group,
        _count("band_rows", band_rows),
        _count("chunk_frames", chunk_frames),
        _count("spatial", spatial, "auto"),
        _place_to_spill(spill),
        _size("spill_limit", spill_limit),
        dtype,
        progress,
    )
    ranks = group.size if group else 1
    if ranks % (settings.spatial or 1):
        raise InvalidArgument(
            f"spatial is {spatial}, but must divide the {ranks} ranks, or be 'auto'"
        )
    tiling = _Tiling(vae, settings)
    for encodes in (True, False):
        tiling.weights(encodes)
    vars(vae).update(_encode=tiling.encode, _decode=tiling.decode)
    return vae


def _tiling_of(vae: nn.Module) -> _Tiling | None:
    tiling = getattr(vars(vae).get("_decode"), "__self__", None)
    return tiling if isinstance(tiling, _Tiling) else None


def untile(vae: Vae) -> Vae:
    if _tiling_of(vae):
        del vars(vae)["_encode"], vars(vae)["_decode"]
    return vae


def schedule(
    vae: nn.Module,
    shape: Sequence[int],
    *,
    encode: bool = False,
    backward: bool = False,
    input_gradient: bool = True,
) -> Schedule:
    """Plans a tiled VAE's decode, or encode, of an input of this shape, and runs nothing. With
    `backward`, for the gradients of the weights that require them, and of the input unless
    `input_gradient` is False. All ranks of a group must call it."""
    if (tiling := _tiling_of(vae)) is None:
        raise InvalidArgument("vae is not tiled; call ht.tile on it first")
    with torch.set_grad_enabled(backward):
        problem = tiling.problem(encode, shape, tiling.weights(encode), input_gradient)
    info = tiling.engine.plan(problem).info
    return Schedule(
        info.memory_bytes,
        info.spill_bytes,
        info.bands,
        info.chunk_frames,
        info.spatial,
        info.multiply_adds,
    )
