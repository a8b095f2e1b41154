"""`ht.shard`."""

import os
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from halotile._abi import InvalidArgument, RankMismatch
from halotile.torch.ranks.flat import ALL_CODES
from halotile.torch.ranks.group import Group, init
from halotile.torch.sharding import interop, modules
from halotile.torch.sharding.engine import PIECES, Engine, Piece
from halotile.torch.sharding.modules import PASSES, Sharding
from halotile.torch.sharding.passes import Passes
from halotile.torch.sharding.specs import Options, Spec, choose_specs, fp32_matrices, table_of_units
from halotile.torch.sharding.team import Team
from halotile.torch.sharding.weights import Weights

Model = TypeVar("Model", bound=nn.Module)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a torch.nn.Module; of a pipeline, "
            "give its unet, transformer or vae"
        )


def _team_of(group: Group) -> Team:
    for team in list(PASSES):
        if team.flat.job is group.flat.job and team.flat.party.ranks == group.flat.party.ranks:
            return team
    team = Team(group.flat)
    PASSES[team] = Passes(team)
    return team


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class _Sources:
    """Where each tensor's values come from: the files, or else rank 0."""

    def __init__(self, model: nn.Module, weights: Weights | None, team: Team) -> None:
        self.weights, self.team = weights, team
        every = [
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ]
        named = [(name, each) for name, each in every if id(each) not in PIECES]
        self.tensors = {id(each): (name, each) for name, each in reversed(named)}
        shapes = weights.shapes if weights else {}
        self.keys = {id(each): name for name, each in named if name in shapes}
        for key, name in self.keys.items():
            if shapes[name] != tuple(shape := self.tensors[key][1].shape):
                raise InvalidArgument(
                    f"{name} is {list(shapes[name])} in the weights, but {list(shape)} in the "
                    "model; build it from the config that is saved with them"
                )
        lacking = [entry for key, entry in reversed(self.tensors.items()) if key not in self.keys]
        empty = [name for name, each in lacking if each.is_meta]
        if empty and team.rank == 0:
            raise InvalidArgument(
                f"the meta device holds {_some(empty)}, which "
                + (f"{weights.path} lacks" if weights else "needs weights=PATH")
                + "; for buffers that no file holds, build the model under ht.empty_parameters()"
            )
        if weights and team.rank == 0:
            if kept := [name for name, each in lacking if isinstance(each, nn.Parameter)]:
                warnings.warn(f"halotile: {weights.path} lacks {_some(kept)}", stacklevel=3)
            if unused := sorted(shapes.keys() - dict(every).keys()):
                warnings.warn(f"halotile: the model has no place for {_some(unused)}", stacklevel=3)

    def whole(self, tensor: Tensor) -> Tensor:
        device = self.team.device
        if self.weights and id(tensor) in self.keys:
            return self.weights.whole(self.keys[id(tensor)]).to(device, tensor.dtype, copy=True)
        if self.team.rank == 0:
            whole = tensor.detach().to(device)
        else:
            whole = torch.empty_like(tensor, device=device)
        if self.team.size > 1:
            self.team.flat.broadcast(whole, 0)
        return whole

    def part(self, tensor: Tensor, piece: Piece) -> Tensor:
        if self.weights and id(tensor) in self.keys:
            return self.weights.part(self.keys[id(tensor)], piece)
        return piece.own_part(self.whole(tensor))


def _require_agreement(team: Team, specs: Sequence[Spec], rest: object, problem: str) -> None:
    """So that one rank's bad argument does not leave the others waiting."""
    digest = str(zlib.crc32(repr((specs, rest)).encode()))
    elements = sum(each.elements for each in specs)
    summary = f"{len(specs)} parameters with {elements} elements (digest {digest})"
    texts = team.flat.texts_of(f"!{problem}" if problem else summary)
    for rank, text in enumerate(texts):
        if text.startswith("!"):
            raise InvalidArgument(problem or f"on rank {rank}, {text[1:]}")
    for rank, text in enumerate(texts):
        if text != texts[0]:
            raise RankMismatch(
                f"rank {rank} shards {text}, but rank 0 shards {texts[0]}; the names, shapes, "
                "dtypes, buffers, what is frozen and the options must be the same on all ranks"
            )


def _replace(model: nn.Module, replacements: dict[int, Tensor]) -> None:
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, each in list(dict.items(table)):
                table[name] = replacements.get(id(each), each)


def _fill(model: nn.Module, engine: Engine, originals: Sequence[Tensor], sources: _Sources) -> None:
    replacements: dict[int, Tensor] = {}
    for piece, original in zip(engine.pieces, originals, strict=True):
        piece.local.copy_(sources.part(original, piece))
        piece.bind()
        replacements[id(original)] = piece.parameter
    for key, (_, tensor) in sources.tensors.items():
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if key in replacements or not is_plain:
            continue
        can_travel = tensor.dtype in ALL_CODES or key in sources.keys
        whole = sources.whole(tensor) if can_travel else tensor.to(engine.team.device)
        is_parameter = isinstance(tensor, nn.Parameter)
        replacements[key] = nn.Parameter(whole, requires_grad=False) if is_parameter else whole
    _replace(model, replacements)


def shard(
    model: Model,
    group: Group | None = None,
    *,
    strategy: str = "all",
    compute_dtype: torch.dtype | None = None,
    offload: bool = False,
    weights: str | os.PathLike[str] | None = None,
    units: Sequence[nn.Module] = (),
    unit_size: int | None = None,
    verbose: bool = False,
) -> Model:
    """Shares the model among the group's ranks, in place, on the group's device. All ranks call
    it. Freeze parameters before it, and make the optimizer after it.

    `strategy` is what is sharded: "all", "gradients" (with the optimizer's state) or "none".
    `compute_dtype` runs the model under that autocast, and gathers its matrices in that dtype.
    `offload` keeps the frozen parameters in pinned host memory. `weights` is a safetensors file,
    index or folder to read the values from; otherwise they are rank 0's. `units` are modules to
    gather on their own, and `unit_size` is the most elements of any other unit. `verbose` prints
    the units.
    """
    require_module(model)
    options = Options(strategy, compute_dtype, offload, list(units), unit_size)
    interop.install()
    team = _team_of(group or init())
    team.require_no_microbatches("ht.shard is called")
    team.meet()
    try:
        specs, originals = choose_specs(model, options, PIECES)
        if not specs:
            raise InvalidArgument(
                "the model has no float parameter that is not sharded already; shard it once"
            )
        if offload and not any(each.frozen for each in specs):
            raise InvalidArgument(
                "offload is for frozen parameters, but the model has none; call "
                "model.requires_grad_(False) first, or give offload=True to ht.AdamW"
            )
        sources = _Sources(model, None if weights is None else Weights(weights), team)
    except InvalidArgument as error:
        _require_agreement(team, [], None, str(error))
        raise
    every = [(name, tuple(each.shape), each.dtype) for name, each in sources.tensors.values()]
    _require_agreement(team, specs, (strategy, every, sorted(sources.keys.values())), "")

    converts = not fp32_matrices(model).isdisjoint(map(id, originals))
    team.models_sharded += 1
    with torch.inference_mode(False), torch.no_grad():
        # A tensor on the meta device cannot be given data.
        parameters = [
            nn.Parameter(torch.empty(0), each.requires_grad) if each.is_meta else each
            for each in originals
        ]
        engine = Engine(team, specs, parameters, strategy, team.models_sharded)
        _fill(model, engine, originals, sources)
    modules.install(model, Sharding(engine, compute_dtype, converts))
    if verbose and team.rank == 0:
        print(f"{type(model).__name__} over {team.size} ranks, sharding {strategy}:")
        print(table_of_units(specs))
    return model


def full_state_dict(model: nn.Module, rank: int | None = None) -> dict[str, Any]:
    """Whole parameters on the host, as the unsharded model would give. All ranks call it. With
    `rank`, only that one gets them, and the others an empty dict."""
    require_module(model)
    teams = interop.teams_of(model.parameters())
    for team in teams if rank is not None else ():
        team.flat.require_rank("rank", rank or 0)
    wants = rank is None or all(team.rank == rank for team in teams)
    state: dict[str, Any] = model.state_dict() if wants else {}
    for team in teams:
        team.meet()
    return state
