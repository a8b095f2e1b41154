"""`python -m halotile.check --ranks N`: a few steps with and without sharding."""

import copy
import io
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import halotile.torch as ht
from halotile.examples import example_inputs, flat_output
from halotile.torch.sharding.specs import STRATEGIES

STEPS, RATE = 3, 0.01
# Of the change in the weights, which is far stricter than of the weights.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}


def _small_model() -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 3, padding=1)]
    for _ in range(6):
        layers += [nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1)]
    return nn.Sequential(*layers)


def _distance(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    gaps = ((each.double() - second[name].double()).square().sum() for name, each in first.items())
    return float(sum(gaps) ** 0.5)


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: each.detach().to("cpu", copy=True) for name, each in model.named_parameters()}


@dataclass
class Trial:
    build: Callable[[], Any] | None
    device: str
    dtype: torch.dtype
    batch: int
    side: int | None

    def _backward(
        self, model: Any, device: torch.device, step: int, numbers: Iterable[int]
    ) -> None:
        for number in numbers:
            seed = 1000 * step + number
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                if self.build:
                    output = model(**example_inputs(model, self.batch, self.side, seed))
                else:
                    shape = (self.batch, 3, self.side or 16, self.side or 16)
                    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
                    output = model(noise.to(device))
            (flat_output(output).float() - 1).square().mean().backward()

    def _unsharded(self, model: Any, device: torch.device, total: int) -> dict[str, Tensor]:
        optimizer = torch.optim.SGD(model.to(device).parameters(), RATE / total)
        for step in range(STEPS):
            self._backward(model, device, step, range(total))
            optimizer.step()
            optimizer.zero_grad()
        return _weights(model)

    def _sharded(self, model: Any, group: ht.Group, strategy: str, total: int) -> float:
        """Returns the seconds of the last step."""
        ht.shard(model, group, strategy=strategy, compute_dtype=self.dtype)
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        for step in range(STEPS):
            start = time.perf_counter()
            with ht.microbatches(model, total) as own:
                self._backward(model, group.device, step, own)
            optimizer.step()
            optimizer.zero_grad()
            group.barrier()
        return time.perf_counter() - start

    def be_rank(self, rank: int, size: int, name: str, verdict: Any) -> None:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
        torch.backends.cudnn.allow_tf32 = False
        group = ht.init(device=self.device, rank=rank, size=size, name=name)
        with redirect_stdout(io.StringIO() if rank else sys.stdout):
            start = (self.build or _small_model)().eval()
        total, agree = size + 1, True  # so that some ranks wait out a round
        if rank == 0:
            with group.busy("training without sharding"):
                wanted = self._unsharded(copy.deepcopy(start), group.device, total)
            change = _distance(wanted, _weights(start))
            print(f"{group}; {STEPS} steps of {total} microbatches")
            print(f"{'strategy':12}{'error of the change':>22}{'a step, ms':>14}")
        for strategy in STRATEGIES:
            model = copy.deepcopy(start)
            seconds = self._sharded(model, group, strategy, total)
            if found := ht.full_state_dict(model, rank=0):
                error = _distance(wanted, found) / max(change, 1e-30)
                agree &= error <= TOLERANCES[self.dtype]
                print(f"{strategy:12}{error:22.1e}{1000 * seconds:14.1f}", flush=True)
        if rank == 0:
            verdict.value = agree

    def run(self, ranks: int) -> bool:
        verdict = torch.multiprocessing.get_context("spawn").Value("b", 0, lock=False)
        name = f"check-{secrets.token_hex(8)}"
        torch.multiprocessing.spawn(self.be_rank, (ranks, name, verdict), ranks)
        return bool(verdict.value)
