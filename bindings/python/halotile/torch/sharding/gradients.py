"""Accumulating and clipping the gradients of sharded models."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from halotile._abi import Error, InvalidArgument
from halotile.torch.sharding.interop import teams_of
from halotile.torch.sharding.modules import PASSES
from halotile.torch.sharding.shard import require_module
from halotile.torch.sharding.team import AFTER_MICROBATCHES


@contextmanager
def microbatches(model: nn.Module, total: int) -> Iterator[range]:
    """One step's `total` microbatches, over all ranks. It gives the numbers of this rank's, perhaps
    none: run one backward pass on the unscaled loss of each, in order. After the block, `grad` has
    their mean, with the same bits on any number of ranks. It covers all models of the same group.
    """
    require_module(model)
    if operator.index(total) < 1:
        raise InvalidArgument(f"total is {total}, but must be 1 or more")
    teams = teams_of(model.parameters())
    if len(teams) != 1:
        raise InvalidArgument(
            f"the model is sharded over {len(teams)} groups, but needs one; call ht.shard(model)"
        )
    team, passes = teams[0], PASSES[teams[0]]
    team.require_no_microbatches("another block of microbatches begins")
    passes.begin_forward()
    team.declare(team.steps, total)
    own, before = range(team.rank, total, team.size), passes.backwards
    try:
        yield own
        if (ran := passes.backwards - before) != len(own):
            raise InvalidArgument(
                f"rank {team.rank} ran {ran} backward passes to sharded parameters, but its share "
                f"of {total} microbatches is {len(own)}; run one for each number that "
                "ht.microbatches gives"
            )
        team.settle(AFTER_MICROBATCHES)
        passes.finish_gradients(total)
    except BaseException as error:
        with suppress(Error):
            if team.size > 1:  # the others' sums hold a part of this step
                team.flat.job.abort(f"{type(error).__name__}: {error}")
            passes.abandon_backward()
            passes.finish_gradients(total, discards=True)
        raise
    finally:
        team.declare(team.steps, 0)


def clip_grad_norm_(model: nn.Module | Iterable[Tensor], max_norm: float) -> Tensor:
    """Clips by the L2 norm of the whole gradient, and returns that norm, which has the same bits on
    every rank and on any number of ranks. All ranks call it."""
    if not max_norm > 0:
        raise InvalidArgument(f"max_norm is {max_norm}, but must be positive; inf only measures")
    given = model.parameters() if isinstance(model, nn.Module) else model
    parameters = [given] if isinstance(given, Tensor) else list(given)
    for team in teams_of(parameters):
        team.require_no_microbatches("the gradients are clipped")
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm)
