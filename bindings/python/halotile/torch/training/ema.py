"""`ht.EMA`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from halotile._abi import InvalidArgument
from halotile.torch.sharding.interop import before_writing
from halotile.torch.sharding.shard import require_module
from halotile.torch.training.state import fp32_like

BATCH_ELEMENTS = 1 << 24  # bounds the temporaries


def _checked(decay: float) -> float:
    if not 0 <= decay <= 1:
        raise InvalidArgument(f"decay is {decay}, but must be from 0 to 1")
    return decay


class EMA:
    """A moving average of a model's trainable parameters, in fp32 and sharded as they are. Make it
    after `ht.shard`. With `offload`, it stays in pinned host memory."""

    def __init__(self, model: nn.Module, decay: float = 0.9999, *, offload: bool = False) -> None:
        require_module(model)
        self.model, self.decay, self.updates = model, _checked(decay), 0
        self.parameters = {n: each for n, each in model.named_parameters() if each.requires_grad}
        if not self.parameters:
            raise InvalidArgument("the model has no trainable parameter to average; unfreeze some")
        self.averages = {
            name: fp32_like(each, offload).copy_(each.detach())
            for name, each in self.parameters.items()
        }

    def _batches(self) -> Iterator[list[str]]:
        batch: list[str] = []
        elements = 0
        for name, each in self.parameters.items():
            if each.shape != self.averages[name].shape:
                raise InvalidArgument(f"{name} has changed its shape; make the EMA after ht.shard")
            if batch and elements + each.numel() > BATCH_ELEMENTS:
                yield batch
                batch, elements = [], 0
            batch.append(name)
            elements += each.numel()
        yield batch

    def update(self, decay: float | None = None) -> None:
        """Call it after the optimizer's step. `decay` holds for this update alone."""
        weight = 1 - (self.decay if decay is None else _checked(decay))
        with torch.no_grad():
            for names in self._batches():
                values = [self.parameters[name] for name in names]
                kept = [self.averages[name] for name in names]
                averages = [
                    each.to(value.device, non_blocking=True)
                    for each, value in zip(kept, values, strict=True)
                ]
                # Three roundings: lerp fuses two of them only in the vector part of its loop, so
                # its bits would depend on where a parameter is cut.
                steps = torch._foreach_sub(values, averages)
                torch._foreach_mul_(steps, weight)
                torch._foreach_add_(averages, steps)
                for each, average in zip(kept, averages, strict=True):
                    if each is not average:
                        each.copy_(average, non_blocking=True)
        self.updates += 1

    def _write(self, values: dict[str, Tensor]) -> None:
        before_writing(self.parameters.values(), "the average takes the weights' place")
        with torch.no_grad():
            for name, each in self.parameters.items():
                each.copy_(values[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """In this block the model has the averages for weights. All ranks enter it."""
        trained = {
            name: each.detach().to("cpu", copy=True) for name, each in self.parameters.items()
        }
        self._write(self.averages)
        try:
            yield
        finally:
            self._write(trained)
