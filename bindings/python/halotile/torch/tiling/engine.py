"""Plans a VAE's passes, and runs them under autograd."""

import ctypes
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halotile import _abi, _vae
from halotile._stream import Stream
from halotile.torch import _adapter
from halotile.torch._op import CODES
from halotile.torch.ranks.group import Group

Held = TypeVar("Held", _vae.Plan, _vae.Tape)

MOST_PLANS = 16

_blocks: dict[int, Tensor] = {}


def _allocate(_: int, place: Any, size: int) -> int | None:
    """The library reports a refusal, with the amount. If even Ctrl-C escaped from here, C would
    take whatever was left for an address."""
    with suppress(BaseException):
        block = _adapter.current.block(size, place.type, place.index)
        _blocks[block.data_ptr()] = block
        return int(block.data_ptr())
    return None


def _free(_: int, __: Any, address: int) -> None:
    del _blocks[address]


_FROM_PYTORCH = _abi.Allocator(None, _abi.Allocate(_allocate), _abi.Free(_free))


@dataclass(frozen=True)
class Settings:
    """Sizes and counts are 0 where they are left open."""

    memory: int
    group: Group | None
    band_rows: int
    chunk_frames: int
    spatial: int
    spill: bool | Path
    spill_limit: int
    dtype: torch.dtype | None
    progress: _vae.Reporter | None


class Problem(NamedTuple):
    encodes: bool
    shape: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype
    input_gradient: bool
    trained: tuple[bool, ...]


class Engine:
    def __init__(self, model: _vae.Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.names = {encodes: model.names(encodes) for encodes in (False, True)}
        self._plans = lru_cache(MOST_PLANS)(self._make_plan)
        self._turn, self._is_running = threading.RLock(), False
        self._holders: weakref.WeakSet[Pass] = weakref.WeakSet()

    def plan(self, problem: Problem) -> _vae.Plan:
        if self.settings.group:
            self.settings.group.flat.handle()  # refuses a closed one, and notes the caller's line
        return self.until_leaving(self._plans(problem, _adapter.current.stream(problem.device)))

    def until_leaving(self, held: Held) -> Held:
        """A plan or a tape would keep this rank in its job."""
        if self.settings.group:
            self.settings.group.flat.job.holders.add(held)
        return held

    def _spill_for(self, stream: Stream) -> int:
        if self.settings.spill is False:
            return _vae.SPILL_NOWHERE
        to_host = self.settings.spill is True and stream.device[0] != _abi.CPU
        return _vae.SPILL_TO_HOST if to_host else _vae.SPILL_TO_FILE

    def _make_plan(self, problem: Problem, stream: Stream) -> _vae.Plan:
        settings, trained = self.settings, bytearray(len(self.model.weights))
        for index, wanted in zip(
            self.names[problem.encodes].values(), problem.trained, strict=True
        ):
            trained[index] = wanted

        def plan_within(memory: int) -> _vae.Plan:
            return _vae.Plan(
                self.model,
                problem.shape,
                stream,
                encodes=problem.encodes,
                dtype=CODES[problem.dtype],
                memory_bytes=memory,
                spill=self._spill_for(stream),
                spill_bytes=settings.spill_limit,
                band_rows=settings.band_rows,
                chunk_frames=settings.chunk_frames,
                input_gradient=problem.input_gradient,
                weight_gradients=bytes(trained),
                group=settings.group and settings.group.flat.handle(),
                spatial=settings.spatial,
                # The library's own host memory has huge pages, and PyTorch's has none.
                allocator=None if stream.device[0] == _abi.CPU else ctypes.pointer(_FROM_PYTORCH),
            )

        if settings.memory > 0:
            with suppress(_abi.OutOfMemory):
                results = self._result_bytes(problem, trained)
                return plan_within(settings.memory - min(results, settings.memory // 4))
        return plan_within(settings.memory)

    def _result_bytes(self, problem: Problem, trained: bytearray) -> int:
        """At most."""
        info, elements = self.model.info, torch.Size(problem.shape).numel()
        pixels_a_latent = info.output_channels * info.scale**2 * info.time_scale
        output = elements if problem.encodes else elements * pixels_a_latent // info.latent_channels
        gradients = sum(
            torch.Size(each.shape[: each.rank]).numel()
            for each, wanted in zip(self.model.weights, trained, strict=True)
            if wanted
        )
        return int(4 * (output + gradients + elements * problem.input_gradient))

    @contextmanager
    def turn_for(self, user: "Pass") -> Iterator[None]:
        """Under a limit, one pass at a time holds memory. The others will run forward again."""
        with self._turn:
            if self._is_running:
                raise _abi.InvalidArgument(
                    "progress calls the VAE that it reports on; use another VAE there"
                )
            if self.settings.memory > 0:
                for holder in self._holders:
                    if holder is not user:
                        holder.drop_tape()
                self._holders = weakref.WeakSet([user])
            self._is_running = True
            try:
                yield
            except _abi.Error as error:
                # Weights require gradients by default, so many who get this never meant to train.
                if (
                    user.has_backward
                    and not user.has_run
                    and (isinstance(error, _abi.OutOfMemory) or "scratch file" in str(error))
                ):
                    raise type(error)(
                        f"{error}; if no gradient is needed, call it under torch.no_grad()"
                    ) from None
                raise
            finally:
                self._is_running = False

    @contextmanager
    def scratch_file(self, plan: _vae.Plan, stream: Stream) -> Iterator[int]:
        if plan.info.spill_bytes == 0 or self._spill_for(stream) != _vae.SPILL_TO_FILE:
            yield 0
            return
        spill = self.settings.spill
        with tempfile.TemporaryFile(dir=spill if isinstance(spill, Path) else None) as file:
            yield file.fileno()


def _blank_gradient(weight: Tensor) -> Tensor:
    """With its input channels last, as the kernels make it."""
    shape = weight.movedim(min(1, weight.dim() - 1), -1).shape
    blank = torch.empty(shape, dtype=torch.float32, device=weight.device)
    return blank.movedim(-1, min(1, weight.dim() - 1))


class Pass:
    """One call of encode or decode, from its forward to its backward."""

    def __init__(self, engine: Engine, problem: Problem, result_dtype: torch.dtype) -> None:
        self.engine, self.problem, self.result_dtype = engine, problem, result_dtype
        self.has_backward, self.has_run = problem.input_gradient or any(problem.trained), False
        self._tape: _vae.Tape | None = None

    def drop_tape(self) -> None:
        if self._tape is not None:
            self._tape.close()
        self._tape = None

    def forward(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        self._plan = self.engine.plan(self.problem)
        y = torch.empty(self._plan.output_shape, dtype=self.result_dtype, device=x.device)

        def run(stream: Stream, **fields: Any) -> None:
            tape = self._plan.forward(stream, self.engine.settings.progress, **fields)
            self._tape = self.engine.until_leaving(tape)

        self._submit(run, {"x": x, "y": y}, {"weights": weights})
        self.has_run = True
        if not self.has_backward:
            self.drop_tape()
        return y

    def backward(self, dy: Tensor, x: Tensor, weights: Sequence[Tensor]) -> list[Tensor | None]:
        # Autograd's thread may have another stream, and the caller may have changed the threads.
        if (plan := self.engine.plan(self.problem)) is not self._plan:
            self.drop_tape()
        self._plan = plan
        dx = torch.empty_like(x) if self.problem.input_gradient else None
        gradients = [
            _blank_gradient(weight) if wanted else None
            for weight, wanted in zip(weights, self.problem.trained, strict=True)
        ]

        def run(stream: Stream, **fields: Any) -> None:
            plan.backward(stream, self.engine.settings.progress, self._tape, **fields)

        try:
            ends = {"x": x, "dy": dy} | ({} if dx is None else {"dx": dx})
            self._submit(run, ends, {"weights": weights, "gradients": gradients})
        finally:
            self.drop_tape()
        return [dx, *gradients]

    def _submit(
        self,
        run: Callable[..., None],
        ends: dict[str, Tensor],
        lists: dict[str, Sequence[Tensor | None]],
    ) -> None:
        adapter, engine = _adapter.current, self.engine
        places = engine.names[self.problem.encodes].values()
        listed = [
            (field, place, tensor)
            for field, tensors in lists.items()
            for place, tensor in zip(places, tensors, strict=True)
            if tensor is not None
        ]
        tensors = [*ends.values(), *(tensor for _, _, tensor in listed)]

        def work(addresses: Sequence[int], stream: Stream) -> None:
            views = [
                _abi.tensor_at(at, adapter.place(t.device), CODES[t.dtype], t.shape, t.stride())
                for at, t in zip(addresses, tensors, strict=True)
            ]
            fields: dict[str, Any] = dict(zip(ends, map(ctypes.pointer, views), strict=False))
            fields |= {field: (_abi.Tensor * len(engine.model.weights))() for field in lists}
            for (field, place, _), view in zip(listed, views[len(ends) :], strict=True):
                fields[field][place] = view
            with engine.scratch_file(self._plan, stream) as number:
                run(stream, scratch_file=number, **fields)

        adapter.submit(work, tensors, self.problem.device, beside=False)


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Pass, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(x, *weights)
        with call.engine.turn_for(call):
            return call.forward(x, weights)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        beside_the_device = dy.device != weights[0].device
        with ctx.call.engine.turn_for(ctx.call):
            return None, *ctx.call.backward(
                dy.contiguous() if beside_the_device else dy, x, weights
            )
