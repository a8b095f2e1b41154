"""Turns models, optimizers and other state into a checkpoint's JSON and arrays, and back."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halotile._abi import InvalidArgument, Unsupported
from halotile.torch.sharding.engine import PIECES, Piece
from halotile.torch.sharding.modules import showing_shards
from halotile.torch.training.ema import EMA
from halotile.torch.training.state import wait_for_device
from halotile.torch.training.store import Checkpoint

DEEPEST = 32


@dataclass
class Local:
    """A tensor that is cut as a parameter is, if that is sharded."""

    tensor: Tensor
    piece: Piece | None

    @staticmethod
    def like(parameter: Tensor, tensor: Tensor) -> "Local":
        return Local(tensor, PIECES.get(id(parameter)))


def kind_of(thing: object) -> str:
    for kind, name in ((nn.Module, "model"), (torch.optim.Optimizer, "optimizer"), (EMA, "ema")):
        if isinstance(thing, kind):
            return name
    if isinstance(thing, dict) or (
        hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    ):
        return "state"
    raise InvalidArgument(
        f"a {type(thing).__name__} is given, but a model, an optimizer, an ht.EMA, a dict or "
        "something with state_dict() is needed; give the step as step=N, and other values in a dict"
    )


def _parameters(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _whole_shape(tensor: Tensor) -> list[int]:
    piece = PIECES.get(id(tensor))
    return list(tensor.shape if piece is None else piece.spec.shape)


def parameters_in(thing: Any) -> list[Tensor]:
    kind = kind_of(thing)
    if kind == "state":
        values = thing.values() if isinstance(thing, dict) else ()
        return [each for each in values if isinstance(each, nn.Parameter)]
    if kind == "optimizer":
        return _parameters(thing)
    return list(thing.parameters() if kind == "model" else thing.parameters.values())


def _tensors_of(model: nn.Module) -> dict[str, Any]:
    with showing_shards():
        return dict(model.state_dict(keep_vars=True))


def _optimizer_state(optimizer: Any) -> dict[str, Any]:
    state, parameters = optimizer.state_dict(), _parameters(optimizer)

    def entry(parameter: Tensor, name: str, value: Any) -> Any:
        if id(parameter) not in PIECES or not isinstance(value, Tensor) or value.dim() == 0:
            return value
        if value.shape != parameter.shape:
            raise Unsupported(
                f"{type(optimizer).__name__} keeps {name} as {list(value.shape)} for a shard of "
                f"{list(parameter.shape)}, so it cannot be cut again; use an elementwise optimizer"
            )
        return Local.like(parameter, value)

    by_index = {
        index: {name: entry(parameters[index], name, value) for name, value in own.items()}
        for index, own in state["state"].items()
    }
    return {**state, "state": by_index, "shapes": [_whole_shape(each) for each in parameters]}


class Snapshot:
    """A copy, on the host, of what this rank will write."""

    def __init__(self, things: dict[str, Any], rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self.arrays: dict[str, Any] = {}
        self.parts: dict[str, Tensor] = {}
        self.firsts: dict[str, int] = {}
        self._keys: dict[int, tuple[str, Tensor]] = {}
        self._shard_shapes = {
            each.local_shape
            for each in PIECES.values()
            if each.count > 1 and len(each.local_shape) > 1 and each.local_shape != each.spec.shape
        }
        self.things = {name: self._thing(name, each) for name, each in things.items()}

    def _thing(self, name: str, thing: Any) -> dict[str, Any]:
        kind = kind_of(thing)
        record: dict[str, Any] = {"kind": kind}
        if kind == "model":
            state = _tensors_of(thing)
            if hasattr(thing, "to_json_string"):
                record["config"] = json.loads(thing.to_json_string())
        elif kind == "optimizer":
            state = _optimizer_state(thing)
        elif kind == "ema":
            wait_for_device(next(iter(thing.parameters.values())).device)
            averages = {n: Local.like(thing.parameters[n], a) for n, a in thing.averages.items()}
            state = {"updates": thing.updates, "averages": averages}
        else:
            state = thing if isinstance(thing, dict) else thing.state_dict()
        return record | {"state": self._encode(state, [name])}

    def _encode(self, value: Any, path: list[str]) -> Any:
        if len(path) > DEEPEST:
            raise InvalidArgument(f"{path[0]} is nested over {DEEPEST} deep; flatten it")
        if isinstance(value, Tensor | Local):
            local = value if isinstance(value, Local) else Local.like(value, value)
            if local.piece is None and local.tensor.shape in self._shard_shapes:
                raise Unsupported(
                    f"{'/'.join(path)} is {list(local.tensor.shape)} like a shard, but of no known "
                    "parameter, so only rank 0's would be saved; for an average, use ht.EMA"
                )
            return {"array": self._array(local, "/".join(path))}
        if isinstance(value, dict):
            pairs = value.items()
            return {
                "dict": [
                    [self._encode(k, path), self._encode(v, [*path, str(k)])] for k, v in pairs
                ]
            }
        if isinstance(value, list | tuple):
            items = [self._encode(each, [*path, str(index)]) for index, each in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, float):  # as text, since JSON has no infinity
            return {"float": repr(float(value))}
        if value is None or isinstance(value, int | str):
            return value
        raise InvalidArgument(
            f"{'/'.join(path)} is a {type(value).__name__}, but a checkpoint holds only tensors, "
            "numbers, text, lists and dicts; convert it, or leave it out"
        )

    def _array(self, local: Local, key: str) -> str:
        tensor, piece = local.tensor, local.piece
        if id(tensor) in self._keys:  # it is tied
            return self._keys[id(tensor)][0]
        while key in self.arrays:
            key += "'"
        self._keys[id(tensor)] = key, tensor
        shape = piece.spec.shape if piece else tuple(tensor.shape)
        order = piece.spec.order if piece else range(tensor.dim())
        self.arrays[key] = {"dtype": str(tensor.dtype), "shape": list(shape), "order": list(order)}
        if piece is None:
            writes = self._rank == 0
        else:
            writes = piece.unit.engine.travels or piece.index % self._size == self._rank
        if writes and tensor.numel() > 0:
            copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            self.parts[key], self.firsts[key] = copy.view(-1), piece.first if piece else 0
        return key


@dataclass
class Stored:
    checkpoint: Checkpoint
    key: str

    @property
    def shape(self) -> list[int]:
        return list(self.checkpoint.arrays[self.key]["shape"])

    def read(self, like: Tensor | None = None) -> Tensor:
        """Cut as that parameter is."""
        piece = PIECES.get(id(like))
        if piece is None:
            return self.checkpoint.read_whole(self.key)
        if tuple(self.checkpoint.arrays[self.key]["order"]) != piece.spec.order:
            return piece.own_part(self.checkpoint.read_whole(self.key)).clone()
        return self.checkpoint.read_range(self.key, piece.first, piece.count).view(
            piece.local_shape
        )


def decode(value: Any, array: Callable[[str], Any]) -> Any:
    if isinstance(value, list):
        return [decode(each, array) for each in value]
    if not isinstance(value, dict):
        return value
    ((tag, inner),) = value.items()
    if tag == "dict":
        return dict(decode(inner, array))
    if tag == "tuple":
        return tuple(decode(inner, array))
    return float(inner) if tag == "float" else array(inner)


def _read(value: Any, like: Tensor | None = None) -> Any:
    if isinstance(value, Stored):
        return value.read(like if like is not None and value.shape == _whole_shape(like) else None)
    if isinstance(value, dict):
        return {key: _read(each, like) for key, each in value.items()}
    return type(value)(map(_read, value)) if isinstance(value, list | tuple) else value


def _require_same(name: str, saved: dict[Any, Any], own: dict[Any, Any]) -> None:
    """Both give shapes."""
    for key in {**own, **saved}:
        if saved.get(key, "absent") != own.get(key, "absent"):
            raise InvalidArgument(
                f"in {name}, {key} is {own.get(key, 'absent')}, but {saved.get(key, 'absent')} in "
                "the checkpoint; build it as the saved one was"
            )


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: each.shape if isinstance(each, Stored) else _whole_shape(each)
        for key, each in state.items()
        if isinstance(each, Stored | Tensor) and not str(key).endswith("_extra_state")
    }


def _fill(targets: dict[str, Tensor], likes: dict[str, Tensor], state: dict[str, Any]) -> None:
    with torch.no_grad():
        for key, target in targets.items():
            target.copy_(state[key].read(likes[key]))


def _load_model(model: nn.Module, state: dict[str, Any]) -> None:
    own = _tensors_of(model)
    tensors = {key: own[key] for key in _shapes(own)}
    _fill(tensors, tensors, state)
    for key in own.keys() & state.keys() - tensors.keys():
        model.get_submodule(key.rpartition(".")[0]).set_extra_state(_read(state[key]))


def _load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    parameters, by_index = _parameters(optimizer), state.pop("state")
    local = {index: _read(own, parameters[index]) for index, own in by_index.items()}
    for index, own in local.items():  # a scalar parameter's step count has its shape
        if isinstance(step := by_index[index].get("step"), Stored):
            own["step"] = step.read()
    optimizer.load_state_dict({**_read(state), "state": local})


def _load_ema(ema: EMA, state: dict[str, Any]) -> None:
    wait_for_device(next(iter(ema.parameters.values())).device)
    _fill(ema.averages, ema.parameters, state["averages"])
    ema.updates = state["updates"]


def _load_dict(values: dict[Any, Any], own: dict[str, Tensor], state: dict[str, Any]) -> None:
    _fill(own, own, state)
    values.update({key: _read(each) for key, each in state.items() if key not in own})


def state_of(checkpoint: Checkpoint, name: str, kind: str) -> Any:
    if checkpoint.things.get(name, {}).get("kind") != kind:
        found = ", ".join(f"{each['kind']} {key!r}" for key, each in checkpoint.things.items())
        raise InvalidArgument(
            f"{checkpoint.folder} has no {kind} {name!r}; it has {found}. Give them as to ht.save"
        )
    return decode(checkpoint.things[name]["state"], partial(Stored, checkpoint))


def prepare_to_load(checkpoint: Checkpoint, name: str, thing: Any) -> Callable[[], None]:
    """Refuses what does not fit. Only the function that it returns changes the thing."""
    kind = kind_of(thing)
    state = state_of(checkpoint, name, kind)
    if kind == "model":
        _require_same(name, _shapes(state), _shapes(_tensors_of(thing)))
        return partial(_load_model, thing, state)
    if kind == "optimizer":

        def layout(shapes: list[Any], groups: list[Any]) -> dict[str, Any]:
            sizes = {"the size of each group": [len(each["params"]) for each in groups]}
            return sizes | {f"parameter {index}": each for index, each in enumerate(shapes)}

        own = layout([_whole_shape(each) for each in _parameters(thing)], thing.param_groups)
        _require_same(name, layout(state.pop("shapes"), state["param_groups"]), own)
        return partial(_load_optimizer, thing, state)
    if kind == "ema":
        _require_same(name, _shapes(state["averages"]), _shapes(thing.parameters))
        return partial(_load_ema, thing, state)
    if not isinstance(thing, dict):
        return lambda: thing.load_state_dict(_read(state))
    parameters = {key: each for key, each in thing.items() if isinstance(each, nn.Parameter)}
    saved = {key: each for key, each in state.items() if key in parameters}
    _require_same(name, _shapes(saved), _shapes(parameters))
    return partial(_load_dict, thing, parameters, state)
