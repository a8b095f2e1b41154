"""Collectives that autograd can follow. The loss is taken to be the sum of all ranks' losses, so
each backward is the collective's transpose, and every rank must run it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from halotile._abi import Unsupported
from halotile.torch.ranks.flat import Flat

Map = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Sizes = Sequence[Sequence[int]]  # for each tensor, each rank's length


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, forward: Map, transpose: Map, *tensors: Tensor) -> Any:
        ctx.map, ctx.transpose = forward, transpose
        outputs = tuple(forward(tensors))
        ctx.mark_dirty(*[each for each in outputs if any(each is given for given in tensors)])
        ctx.mark_non_differentiable(*[each for each in outputs if not each.is_floating_point()])
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        # A map may work in place.
        gradients = linear(ctx.transpose, ctx.map, [each.clone() for each in upstream])
        wanted = zip(gradients, ctx.needs_input_grad[2:], strict=True)
        return None, None, *[each if needed else None for each, needed in wanted]


def linear(forward: Map, transpose: Map, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        outputs: Sequence[Tensor] = _Linear.apply(forward, transpose, *tensors)
        return outputs
    return forward(tensors)


def in_place(forward: Map, transpose: Map, tensors: Sequence[Tensor]) -> None:
    """A leaf, such as a parameter, just takes its new values."""
    tensors = [each.detach() if each.is_leaf and each.requires_grad else each for each in tensors]
    if linear(forward, transpose, tensors) is tensors:  # autograd did not see it
        note_written(tensors)


def note_written(tensors: Sequence[Tensor]) -> None:
    """So that a backward that saved their old values is refused."""
    for each in tensors:
        if not each.is_inference():
            torch.autograd.graph.increment_version(each)


def only_if_linear(op: str, transpose: Map) -> Map:
    def refuse(_: Sequence[Tensor]) -> Sequence[Tensor]:
        raise Unsupported(f"a {op} over ranks has no gradient; detach its input")

    return transpose if op in ("sum", "mean") else refuse


def _counts(rows: Tensor, sizes: Sequence[int]) -> list[int]:
    return [length * prod(rows.shape[1:]) for length in sizes]


def gather(flat: Flat, dim: int, sizes: Sizes, divisor: int = 1) -> Map:
    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        parts = [each.movedim(dim, 0) for each in tensors]
        splits = [
            (part.new_empty(sum(lengths), *part.shape[1:]), part, _counts(part, lengths))
            for part, lengths in zip(parts, sizes, strict=True)
        ]
        flat.all_gather(splits)
        wholes = [_with_dim(whole, dim) for whole, _, _ in splits]
        return wholes if divisor == 1 else [whole / divisor for whole in wholes]

    return run


def scatter(flat: Flat, dim: int, sizes: Sizes, op: str) -> Map:
    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        wholes = [each.movedim(dim, 0) for each in tensors]
        splits = [
            (whole, whole.new_empty(lengths[flat.rank], *whole.shape[1:]), _counts(whole, lengths))
            for whole, lengths in zip(wholes, sizes, strict=True)
        ]
        flat.reduce_scatter(splits, op)
        return [_with_dim(part, dim) for _, part, _ in splits]

    return run


def _with_dim(rows: Tensor, dim: int) -> Tensor:
    """Not a view, which autograd would not let the caller change in place."""
    return rows if dim % rows.dim() == 0 else rows.movedim(0, dim).contiguous().detach()


def reduce(flat: Flat, op: str) -> Map:
    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        flat.all_reduce(tensors, op)
        return tensors

    return run


def spread(flat: Flat, root: int) -> Map:
    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        flat.broadcast(tensors[0], root)
        return tensors

    return run


def sum_at(flat: Flat, root: int) -> Map:
    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        flat.all_reduce(tensors, "sum")
        return tensors if flat.rank == root else [tensors[0].zero_()]

    return run


def shuffle(flat: Flat, sent: Sequence[int], received: Sequence[int]) -> Map:
    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        x = tensors[0]
        y = x.new_empty(sum(received), *x.shape[1:])
        flat.all_to_all(x, _counts(x, sent), y, _counts(x, received))
        return [y]

    return run
