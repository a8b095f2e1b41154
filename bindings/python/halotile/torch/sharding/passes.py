"""Decides when units are whole.

Each call of a module is a *frame*. A unit is held from the first time that a frame reads one of its
parameters until the frame ends. A hook on the frame's outputs holds it again for backward. Autograd
runs its nodes from the newest to the oldest, so that hold ends once backward reaches a frame that
had ended before this one began.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halotile._abi import InvalidArgument, Unsupported
from halotile.torch import _adapter
from halotile.torch.sharding.engine import Piece, Unit
from halotile.torch.sharding.team import AFTER_BACKWARD, AFTER_FORWARD, Team

_task_id = torch._C._current_graph_task_id
_next_node = torch._C._autograd._get_sequence_nr
NO_TASK = -1
FIRST_TO_RUN = 2**64 - 2  # of autograd's nodes that are ready
DEEPEST_OUTPUT = 6


def tensors_in(value: Any, depth: int = DEEPEST_OUTPUT) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth > 0 and not isinstance(value, nn.Module | type):
        if not isinstance(value, list | tuple):
            value = (
                value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            ).values()
        for each in value:
            yield from tensors_in(each, depth - 1)


def _is_weight(tensor: Tensor, units: list[Unit]) -> bool:
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        storage = tensor.untyped_storage()
        for unit in units:
            if storage is unit.storage:
                return True
    return False


class _Whole(torch.autograd.Function):  # type: ignore[misc]
    """One node a unit serves all its uses, so autograd calls it once, with their sums."""

    @staticmethod
    def forward(ctx: Any, passes: "Passes", unit: Unit, anchor: Tensor, *_: Tensor) -> Any:
        ctx.passes, ctx.unit = passes, weakref.ref(unit)
        ctx.set_materialize_grads(False)
        return tuple(each.plain.data for each in unit.trainable)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        unit = ctx.unit()
        if unit is not None and any(each is not None for each in gradients):
            _refuse_autograd_grad(ctx)
            with torch.no_grad():
                ctx.passes.offer(unit, gradients)
        return (None,) * (3 + len(gradients))


def _refuse_autograd_grad(node: Any) -> None:
    try:
        if not torch._C._will_engine_execute_node(node.next_functions[0][0]):  # the anchor
            for leaf, _ in node.next_functions[1:]:
                if leaf is not None:
                    torch._C._will_engine_execute_node(leaf)
    except RuntimeError:
        raise Unsupported(
            "torch.autograd.grad is asked for a sharded parameter; call backward(), and read .grad"
        ) from None


class _Task:
    """A run of the autograd engine. Reentrant checkpoints nest them."""

    def __init__(self, end: Callable[[], None]) -> None:
        self.holds: dict[Unit, int] = {}  # until backward reaches this tick
        self.end = weakref.ref(end)  # autograd drops it unrun after an exception


class Passes:
    def __init__(self, team: Team) -> None:
        self.team = team
        self.frames: list[list[Unit]] = []
        self.backwards = 0  # that have had gradients for a sharded parameter
        self.copies: dict[Piece, Tensor] | None = None  # while a state_dict is being made
        self.shows_shards = False  # even in a frame or a state_dict
        team.before_meeting = self.recover
        self._thread = 0
        self._ticks = itertools.count()
        self._tasks: dict[int, _Task] = {}
        self._pinned: list[Unit] = []
        self._has_offered = self._makes_graph = False
        self._stream: int | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Passes":
        return self

    def __reduce__(self) -> Any:
        return self.team.__reduce__()

    def seen_as(self, piece: Piece) -> Tensor:
        """What reading a parameter gives: the whole while the model computes, else the shard."""
        unit = piece.unit
        if self.shows_shards:
            return piece.parameter
        if self.frames and self._is_own_thread():
            if unit not in self.frames[-1]:
                unit.hold(bool(self._tasks))
                self.frames[-1].append(unit)
        elif self._tasks and _task_id() != NO_TASK:  # a checkpointed function that is no module
            self._hold_for_backward(self._task(), unit, -1)
        elif self.copies is not None:
            if piece not in self.copies:
                self.copies |= unit.copy()
            return self.copies[piece]
        else:
            return piece.parameter
        whole = piece.tracked if piece.parameter.requires_grad else piece.plain
        if whole is None:
            whole = self._track(piece)
        if whole._version != piece.version:
            raise Unsupported(
                f"the model has written to {piece.spec.name} while it was whole, which no shard "
                "keeps; compute a new tensor there, or write between steps"
            )
        return whole

    def _is_own_thread(self) -> bool:
        """A GPU's backward has a thread of its own, for which the caller waits."""
        return self._thread == get_ident() or _task_id() != NO_TASK

    def _track(self, piece: Piece) -> Tensor:
        if piece.spec.frozen:
            raise InvalidArgument(
                f"{piece.spec.name} requires a gradient, but was frozen when it was sharded; "
                "unfreeze it before ht.shard, after which it may be frozen and thawed at will"
            )
        unit = piece.unit
        with torch.inference_mode(False), torch.enable_grad():
            anchor = torch.empty(0, device=self.team.device, requires_grad=True)
            wholes = _Whole.apply(self, unit, anchor, *(each.parameter for each in unit.trainable))
        wholes[0].grad_fn._set_sequence_nr(FIRST_TO_RUN)
        for each, whole in zip(unit.trainable, wholes, strict=True):
            each.tracked, each.plain, each.version = whole, each.plain.data, 0
        return piece.tracked

    def run_frame(self, call: Callable[[], Any], waits: bool) -> Any:
        """If it `waits`, an outermost frame serves the other ranks until theirs have ended too."""
        if self.frames:
            if not self._is_own_thread():
                raise InvalidArgument("two threads run sharded models at once; let them take turns")
            return self._run(call, False)
        self._thread = get_ident()
        if _task_id() != NO_TASK:  # a checkpoint is recomputing
            self._task()
            return self._run(call, False)
        self.begin_forward()
        try:
            outputs = self._run(call, True)
        finally:
            self._end_pass(expires=not torch.is_grad_enabled())
        if waits:
            self.team.settle(AFTER_FORWARD)
        return outputs

    def begin_forward(self) -> None:
        self.team.flat.handle()
        self.recover()
        self._end_pass(expires=True)  # the values may have been written since
        # A node runs on the stream that it was made on.
        if (stream := _adapter.current.stream_identity(self.team.device)) != self._stream:
            self._stream = stream
            for engine in self.team.engines:
                for piece in engine.pieces:
                    piece.tracked = None

    def _end_pass(self, expires: bool) -> None:
        for engine in list(self.team.engines):
            engine.end_pass()
            if expires and not self.team.microbatches:
                engine.expire()

    def _run(self, call: Callable[[], Any], is_outermost: bool) -> Any:
        touched: list[Unit] = []
        start, first_node = next(self._ticks), _next_node()
        self.frames.append(touched)
        try:
            outputs = call()
            if touched or is_outermost:
                outputs, newest = self._hook(outputs, touched, start)
                if _next_node() > max(first_node, newest + 1) and torch.is_grad_enabled():
                    self._hand_on(touched)
            return outputs
        finally:
            self.frames.pop()
            for unit in touched:
                unit.holds -= 1

    def _hand_on(self, touched: list[Unit]) -> None:
        """For a frame with nodes that are newer than its outputs', such as of a stored loss."""
        heir = self.frames[-2] if len(self.frames) > 1 else self._pinned
        for unit in touched:
            if unit not in heir:
                unit.holds += 1
                heir.append(unit)

    def _hook(self, outputs: Any, touched: list[Unit], start: int) -> tuple[Any, int]:
        """Returns the outputs, and the number of their newest node."""
        tensors = [outputs] if type(outputs) is Tensor else list(tensors_in(outputs))
        for tensor in tensors:
            if _is_weight(tensor, touched):  # whose memory is about to go
                outputs = tree_map_only(
                    Tensor, lambda x: x.clone() if _is_weight(x, touched) else x, outputs
                )
                tensors = list(tensors_in(outputs))
                break
        hook, newest = partial(self._reach, touched, start, next(self._ticks)), -1
        for tensor in tensors:
            # A view loses its own node if it is written to.
            node = (tensor if tensor._base is None else tensor._base).grad_fn
            if node is not None and type(node) is not _Whole._backward_cls:
                node.register_prehook(hook)
                newest = max(newest, (tensor.grad_fn or node)._sequence_nr())
        return outputs, newest

    def _task(self) -> _Task:
        key = _task_id()
        if key not in self._tasks:
            if any(each.end() is None for each in self._tasks.values()):
                self.abandon_backward()
            end = partial(self._end_task, key)
            torch.autograd.Variable._execution_engine.queue_callback(end)
            self._tasks[key] = _Task(end)
        return self._tasks[key]

    def _reach(self, touched: list[Unit], start: int, end: int, _: Any) -> None:
        task = self._task()
        for unit in [each for each, since in task.holds.items() if since > end]:
            del task.holds[unit]
            unit.holds -= 1
        for unit in touched:
            self._hold_for_backward(task, unit, start)
            if torch.is_grad_enabled():  # the graph that create_graph makes has no frames
                self._makes_graph = True
                unit.holds += 1
                self._pinned.append(unit)

    def _hold_for_backward(self, task: _Task, unit: Unit, start: int) -> None:
        if unit not in task.holds:
            unit.hold(True)
        task.holds[unit] = min(start, task.holds.get(unit, start))

    def offer(self, unit: Unit, gradients: tuple[Tensor | None, ...]) -> None:
        self._task()
        self._has_offered = True
        unit.offer(gradients)

    def unpin(self) -> None:
        if self._pinned:
            while self._pinned:
                self._pinned.pop().holds -= 1
            self._end_pass(expires=True)

    def _end_task(self, key: int, discards: bool = False) -> None:
        for unit in self._tasks.pop(key).holds:
            unit.holds -= 1
        if self._tasks:
            return
        has_offered, makes_graph = self._has_offered, self._makes_graph
        self._has_offered = self._makes_graph = False
        if has_offered and not makes_graph:
            self.unpin()
        self._end_pass(expires=True)
        self.backwards += has_offered
        if has_offered or any(engine.travels for engine in self.team.engines):
            self.team.settle(AFTER_BACKWARD if has_offered else AFTER_FORWARD)
        if has_offered and not self.team.microbatches:
            self.finish_gradients(self.team.size, discards)

    def recover(self) -> None:
        if self._tasks and _task_id() == NO_TASK:
            self.abandon_backward()

    def abandon_backward(self) -> None:
        """After an exception in backward. Its gradients are dropped, since the caller has had no
        way to clear them."""
        for key in list(self._tasks):
            self._end_task(key, discards=True)

    def finish_gradients(self, divisor: int, discards: bool = False) -> None:
        with torch.no_grad():
            for engine in sorted(self.team.engines, key=lambda each: each.key):
                engine.expire()
                engine.finish_gradients(divisor, discards)
