"""The parts of PyTorch that would take a rank's shard for the whole, and go wrong in silence:
gradient norms, the loss scaler's check for overflow, and optimizers. They are changed for sharded
parameters only, when the first model is sharded."""

import math
import weakref
from collections.abc import Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from halotile._abi import Unsupported
from halotile.torch.sharding.engine import PIECES, Engine, Piece
from halotile.torch.sharding.modules import PASSES
from halotile.torch.sharding.team import Team

# Their updates mix a parameter's elements.
NOT_ELEMENTWISE = (
    *("adafactor", "came", "dadapt", "galore", "lamb", "lars", "lbfgs", "muon", "novograd"),
    *("prodigy", "shampoo", "soap"),
)

_pieces_by_optimizer: "weakref.WeakKeyDictionary[Any, tuple[Any, list[Piece]]]"
_pieces_by_optimizer = weakref.WeakKeyDictionary()


def _teams(pieces: Iterable[Piece]) -> list[Team]:
    return list(dict.fromkeys(each.unit.engine.team for each in pieces))


def teams_of(parameters: Iterable[Tensor]) -> list[Team]:
    return _teams(piece for each in parameters if (piece := PIECES.get(id(each))))


def before_writing(parameters: Iterable[Tensor], what: str) -> None:
    """Collective. Afterwards no rank has or wants their old values."""
    for team in teams_of(parameters):
        team.require_no_microbatches(what)
        PASSES[team].unpin()
        team.meet()


def _pieces_of(optimizer: Any) -> list[Piece]:
    groups = optimizer.param_groups
    stamp = (len(PIECES), [len(group["params"]) for group in groups])
    known = _pieces_by_optimizer.get(optimizer)
    if known is None or known[0] != stamp:
        found = [PIECES.get(id(each)) for group in groups for each in group["params"]]
        known = _pieces_by_optimizer[optimizer] = stamp, [each for each in found if each]
    return known[1]


def _before_step(optimizer: Any, *_: Any) -> None:
    teams, name = _teams(_pieces_of(optimizer)), type(optimizer).__name__
    if teams and any(word in name.lower() for word in NOT_ELEMENTWISE):
        raise Unsupported(
            f"{name} needs whole parameters, but these are sharded; use an optimizer that treats "
            "each element alone, such as AdamW, SGD or Lion"
        )
    for team in teams:
        team.require_no_microbatches("the optimizer steps")
        if PASSES[team].frames:
            raise Unsupported(
                "the optimizer steps inside a method of the model, where parameters are whole and "
                "have no gradients; step outside, or begin that method's name with _"
            )
        PASSES[team].unpin()


def _after_step(optimizer: Any, *_: Any) -> None:
    pieces = _pieces_of(optimizer)
    # So that autograd refuses an older graph that has saved them, as it does without sharding.
    stepped = [each for each in pieces if each.parameter.grad is not None]
    torch.autograd.graph.increment_version(
        [whole for each in stepped for whole in (each.plain, each.tracked) if whole is not None]
    )
    for each in stepped:
        each.version += 1
    for team in _teams(pieces):
        team.declare(team.steps + 1, 0)


def _total_norm(usual: Any) -> Any:
    @wraps(usual)
    def total_norm(
        tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: Any = None
    ) -> Tensor:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        owners = {id(each.parameter.grad): each for each in PIECES.values()}
        sharded: dict[Engine, dict[Piece, Tensor]] = {}
        for each in tensors:
            if piece := owners.get(id(each)):
                sharded.setdefault(piece.unit.engine, {})[piece] = each
        if not sharded:
            return usual(tensors, norm_type, error_if_nonfinite, foreach)
        if float(norm_type) != 2:
            raise Unsupported(f"norm_type is {norm_type}, but must be 2 for sharded gradients")
        for team in dict.fromkeys(engine.team for engine in sharded):
            team.meet()
        norms = [engine.norm(arrays) for engine, arrays in sharded.items()]
        if rest := [each for each in tensors if id(each) not in owners]:
            norms.append(usual(rest, 2.0, False, foreach).to(norms[0]))
        total = norms[0] if len(norms) == 1 else torch.stack(norms).norm()
        if error_if_nonfinite and not math.isfinite(total):
            raise RuntimeError(f"the gradient norm is {float(total)}, so it cannot be clipped")
        return total

    return total_norm


def _unscale(usual: Any) -> Any:
    @wraps(usual)
    def unscale(scaler: Any, optimizer: Any, *arguments: Any, **named: Any) -> Any:
        found = usual(scaler, optimizer, *arguments, **named)
        for team in _teams(_pieces_of(optimizer)):
            team.meet()
            team.flat.all_reduce(
                [each for each in found.values() if each.device == team.device], "max"
            )
        return found

    return unscale


@cache
def install() -> None:
    clipping = torch.nn.utils.clip_grad
    if not hasattr(clipping, "_get_total_norm"):
        raise Unsupported(f"PyTorch is {torch.__version__}, but ht.shard needs 2.6; upgrade it")
    clipping._get_total_norm = torch.nn.utils.get_total_norm = _total_norm(clipping._get_total_norm)
    torch.amp.GradScaler._unscale_grads_ = _unscale(torch.amp.GradScaler._unscale_grads_)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
