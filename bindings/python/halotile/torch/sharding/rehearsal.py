"""Runs a microbatch on tensors that have no data, and follows the memory that they would take."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from halotile.torch.sharding.passes import FIRST_TO_RUN, tensors_in
from halotile.torch.sharding.specs import Spec


@dataclass
class Subject:
    model: nn.Module
    specs: list[Spec]
    parameters: list[Tensor]


class _Tally(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.known: weakref.WeakSet[Any] = weakref.WeakSet()
        self.live = self.peak = 0

    def _drop(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        results = op(*arguments, **(named or {}))
        for each in tree_leaves(results):
            if isinstance(each, Tensor) and (storage := each.untyped_storage()) not in self.known:
                self.known.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._drop, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return results


class _Reduce(torch.autograd.Function):  # type: ignore[misc]
    """Takes a unit's gradients away as soon as it has them all, as the real node does."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *wholes: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in wholes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return (None,) * (1 + len(gradients))


def _stand_ins(subject: Subject, tally: _Tally) -> dict[int, Tensor]:
    made = {
        id(each): torch.empty_strided(each.shape, each.stride(), dtype=each.dtype)
        for each in (*subject.model.parameters(), *subject.model.buffers())
    }
    by_unit: dict[int, list[int]] = {}
    for spec, each in zip(subject.specs, subject.parameters, strict=True):
        made[id(each)] = torch.empty_strided(spec.shape, spec.strides, dtype=spec.compute_dtype)
        if not spec.frozen:
            by_unit.setdefault(spec.unit, []).append(id(each))
    for keys in by_unit.values():
        wholes = _Reduce.apply(torch.empty(0, requires_grad=True), *map(made.get, keys))
        wholes[0].grad_fn._set_sequence_nr(FIRST_TO_RUN)
        made |= zip(keys, wholes, strict=True)
    tally.known |= {each.untyped_storage() for each in made.values()}
    return made


@contextmanager
def _swapped(model: nn.Module, stand_ins: dict[int, Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                for name, each in table.items():
                    undo.callback(partial(table.__setitem__, name, each))
                    table[name] = stand_ins.get(id(each), each)
        yield


def rehearse(
    subjects: Sequence[Subject], forward: Callable[[], Any], compute_dtype: torch.dtype | None
) -> int:
    """The most bytes of activations."""
    tally = _Tally()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad(), ExitStack() as stack:
        for each in subjects:
            stack.enter_context(_swapped(each.model, _stand_ins(each, tally)))
        with tally:
            with torch.autocast(
                "cpu", compute_dtype, enabled=compute_dtype not in (None, torch.float32)
            ):
                outputs = [each for each in tensors_in(forward()) if each.requires_grad]
            if outputs:
                torch.autograd.backward([each.float().square().mean() for each in outputs])
    return tally.peak
