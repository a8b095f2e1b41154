"""What a sharded model's modules get: stand-ins for their parameter tables and some methods. Their
classes stay as they are, so `ht.patch`, LoRA and `isinstance` notice nothing."""

import copy
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from halotile._abi import InvalidArgument
from halotile.torch.sharding.engine import PIECES, Engine
from halotile.torch.sharding.passes import Passes, tensors_in
from halotile.torch.sharding.specs import memory_order, own_parameters
from halotile.torch.sharding.team import AFTER_FORWARD, Team

# Methods that may be given tensors, but manage parameters instead of computing with them.
MANAGING = ("_", "add_", "from_", "init", "load", "register", "resize", "save", "set_")

PASSES: dict[Team, Passes] = {}
_watched: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Sharding:
    """What one call of `ht.shard` has made."""

    changes = 0  # to the parameters or children of any module in a sharded model

    def __init__(self, engine: Engine, compute_dtype: torch.dtype | None, converts: bool) -> None:
        """`converts` is whether autocast would keep a whole copy of some weights."""
        self.engine, self.passes = engine, PASSES[engine.team]
        self.compute_dtype = None if compute_dtype == torch.float32 else compute_dtype
        self.may_warn = converts and engine.travels and self.compute_dtype is None
        self.is_running = False

    def run(self, call: Callable[[], Any]) -> Any:
        """The outermost of its frames."""
        device = self.engine.team.device.type
        if self.may_warn and torch.is_autocast_enabled(device) and torch.is_grad_enabled():
            self.may_warn = False
            warnings.warn(
                "halotile: under autocast, backward keeps a whole copy of each fp32 weight; give "
                f"ht.shard compute_dtype={torch.get_autocast_dtype(device)} to avoid that",
                stacklevel=5,
            )
        self.is_running = True
        try:
            if self.compute_dtype is None:
                return self.passes.run_frame(call, self.engine.travels)
            with torch.autocast(device, self.compute_dtype):
                return self.passes.run_frame(call, self.engine.travels)
        finally:
            self.is_running = False


def _note_change(module: nn.Module, *_: object) -> None:
    Sharding.changes += module in _watched


@cache
def _watch_for_changes() -> None:
    nn.modules.module.register_module_module_registration_hook(_note_change)
    nn.modules.module.register_module_parameter_registration_hook(_note_change)


class Table(dict[str, Any]):
    """In place of `_parameters`. Its views are lazy, so a look at one parameter gathers no more."""

    engines: list[Engine]

    def __getitem__(self, name: str) -> Any:
        parameter = dict.__getitem__(self, name)
        piece = PIECES.get(id(parameter))
        return parameter if piece is None else PASSES[piece.unit.engine.team].seen_as(piece)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return ((name, self[name]) for name in list(self))

    def values(self) -> Any:
        return (self[name] for name in list(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        twin = Table()
        twin.engines = [copy.deepcopy(each, memo) for each in self.engines]
        twin.update({name: copy.deepcopy(each, memo) for name, each in dict.items(self)})
        return twin


class StandIn:
    """For one method of one module. Unlike a closure, it follows the module into a deep copy."""

    def __init__(self, module: nn.Module, name: str, sharding: Sharding) -> None:
        self.module, self.name, self.sharding = module, name, sharding
        self.inner = module.__dict__.get(name)
        self.is_transparent = self.inner is None

    @property
    def __wrapped__(self) -> Any:
        return self.inner or getattr(type(self.module), self.name).__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__func__", "__self__", "__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


class Frame(StandIn):
    checked_at = -1

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "checked_at": -1}  # a copy's modules are not watched yet

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call_eagerly)(arguments, named)
        call, sharding = partial(self.__wrapped__, *arguments, **named), self.sharding
        if sharding.is_running:
            return sharding.passes.run_frame(call, False)
        if self.checked_at != Sharding.changes and not sharding.passes.frames:
            self._refuse_newcomers()
        return sharding.run(call)

    def _call_eagerly(self, arguments: Any, named: Any) -> Any:
        warnings.warn("halotile: torch.compile leaves a sharded model as it is", stacklevel=1)
        return self(*arguments, **named)

    def _refuse_newcomers(self) -> None:
        for path, module in self.module.named_modules():
            _watched.add(module)
            for name, each in own_parameters(module):
                if each.requires_grad and id(each) not in PIECES:
                    raise InvalidArgument(
                        f"{path}{'.' * bool(path)}{name} was added after ht.shard, so ranks would "
                        "not share its gradients; call ht.shard on the model again"
                    )
        self.checked_at = Sharding.changes


class Entry(Frame):
    """A public method, such as `encode`. One that is given no tensor is taken to want shards."""

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if next(tensors_in((arguments, named), 3), None) is None:
            return self.__wrapped__(*arguments, **named)
        return super().__call__(*arguments, **named)


class StateDict(StandIn):
    def __call__(self, *arguments: Any, **named: Any) -> Any:
        passes = self.sharding.passes
        if passes.copies is not None or passes.frames or passes.shows_shards:
            return self.__wrapped__(*arguments, **named)
        passes.recover()
        passes.copies = {}
        try:
            state = self.__wrapped__(*arguments, **named)
        finally:
            passes.copies = None
        if any(each.travels for each in passes.team.engines):
            passes.team.settle(AFTER_FORWARD)
        return state


@contextmanager
def showing_shards() -> Iterator[None]:
    before = {each: each.shows_shards for each in PASSES.values()}
    try:
        for each in before:
            each.shows_shards = True
        yield
    finally:
        for each, shows in before.items():
            each.shows_shards = shows


class OnShards(StandIn):
    """For what a forward may call, but must reach the parameters themselves."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        with showing_shards():
            return self.__wrapped__(*arguments, **named)


class Skipped(StandIn):
    def __call__(self) -> None:
        pass


class LoadState(StandIn):
    def __call__(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> Any:
        self.sharding.passes.unpin()
        for name, parameter in own_parameters(self.module):
            piece, whole = PIECES.get(id(parameter)), state.get(prefix + name)
            if piece is None or not isinstance(whole, Tensor):
                continue
            fits = tuple(whole.shape) == piece.spec.shape
            state[prefix + name] = piece.own_part(whole.detach()) if fits else parameter.detach()
            if not fits:
                rest[-1].append(
                    f"{prefix}{name} is {list(whole.shape)}, but must be {list(piece.spec.shape)}"
                )
        return self.__wrapped__(
            state, prefix, {**metadata, "assign_to_params_buffers": False}, *rest
        )


class Convert(StandIn):
    """`to`, `half` and the like, which must leave the shards where they are."""

    def __call__(self, convert: Callable[[Tensor], Tensor], *rest: Any, **named: Any) -> Any:
        for _, parameter in own_parameters(self.module):
            if piece := PIECES.get(id(parameter)):
                spec, device = piece.spec, piece.unit.engine.team.device
                shape = [min(size, 2) for size in spec.shape]
                like = torch.empty_permuted(shape, spec.order, dtype=spec.dtype, device=device)
                made = convert(like)
                if (made.dtype, made.device, memory_order(made)) != (
                    spec.dtype,
                    device,
                    memory_order(like),
                ):
                    raise InvalidArgument(
                        f"{spec.name} is sharded as {spec.dtype} on {device}, so its dtype, device "
                        "and memory format are fixed; convert the model before ht.shard, and see "
                        "its compute_dtype and offload"
                    )
        return self.__wrapped__(lambda x: x if id(x) in PIECES else convert(x), *rest, **named)


class NotForDdp:
    """DistributedDataParallel reads this list before anything else."""

    def __iter__(self) -> Iterator[str]:
        raise InvalidArgument(
            "a sharded model is being wrapped in DistributedDataParallel, but ht.shard already "
            "averages its gradients. Under Accelerate, change `model, optimizer, ... = "
            "accelerator.prepare(model, optimizer, ...)` to `optimizer, ... = "
            "accelerator.prepare(optimizer, ...)`, and give ht.shard the compute_dtype"
        )


@cache
def _entries(kind: type) -> list[str]:
    return [
        name
        for name in dir(kind)
        if not name.startswith(MANAGING)
        and not hasattr(nn.Module, name)
        and inspect.isfunction(inspect.getattr_static(kind, name, None))
    ]


def install(model: nn.Module, sharding: Sharding) -> None:
    _watch_for_changes()
    for module in model.modules():
        own = [piece for _, each in own_parameters(module) if (piece := PIECES.get(id(each)))]
        if own:
            table = module.__dict__["_parameters"] = Table(dict.items(module._parameters))
            table.engines = list(dict.fromkeys(piece.unit.engine for piece in own))
        if not any(id(each) in PIECES for each in module.parameters()):
            continue
        own_class: type = type(module)
        stand_ins: dict[str, type[StandIn]] = {
            **dict.fromkeys(_entries(own_class), Entry),
            "_call_impl": Frame,
            "state_dict": StateDict,
            "_load_from_state_dict": LoadState,
            "_apply": Convert,
            "zero_grad": OnShards,
            "requires_grad_": OnShards,
            # For cuDNN, it would move the whole weights to a buffer of its own.
            **({"flatten_parameters": Skipped} if isinstance(module, nn.RNNBase) else {}),
            **({"forward": Frame} if module is model else {}),
        }
        for name, kind in stand_ins.items():
            if name not in module.__dict__ or inspect.isroutine(module.__dict__[name]):
                module.__dict__[name] = kind(module, name, sharding)
    model.__dict__["_ddp_params_and_buffers_to_ignore"] = NotForDdp()
