"""What is decided about a model's parameters before anything is allocated."""

import ctypes
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from halotile import _abi
from halotile._abi import InvalidArgument, Unsupported, check, library
from halotile.torch._op import CODES

STRATEGIES = {"all": 0, "gradients": 1, "none": 2}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# A few units are whole at a time, so each should be a small part of the model; but a transfer
# gains nothing by being larger than this.
FEWEST_UNITS, LARGEST_UNIT = 16, 1 << 27
# Autocast would convert these layers' weights anyway.
MATRIX_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions, outermost first."""
    dims = range(tensor.dim())
    return tuple(dims if tensor.is_contiguous() else sorted(dims, key=lambda d: -tensor.stride(d)))


@dataclass(frozen=True)
class Spec:
    """A parameter is cut as a flat array in its memory order, so channels-last stays so."""

    name: str
    shape: tuple[int, ...]
    order: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    compute_dtype: torch.dtype
    unit: int
    frozen: bool
    offloaded: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def own_parameters(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, each) for name, each in dict.items(module._parameters) if each is not None)


def can_shard(name: str, parameter: Tensor) -> bool:
    """Frozen ones of other kinds, such as quantised weights, stay whole."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    if is_plain and parameter.dtype in FLOATS:
        return True
    if parameter.requires_grad:
        raise Unsupported(
            f"{name} is a trainable {type(parameter).__name__} of {parameter.dtype}, but must be a "
            "dense Parameter of float32, bfloat16 or float16; convert or freeze it, or run a lazy "
            "module once"
        )
    return False


class _UnitPicker:
    """Takes the largest subtrees within the limit, and joins neighbours while they stay within it.
    A tied parameter goes with its first owner."""

    def __init__(self, names: dict[int, str], limit: int, apart: Iterable[nn.Module]) -> None:
        self.unclaimed, self.limit, self.apart = set(names), limit, set(apart)
        self.units: list[list[Tensor]] = []
        self.room = -1  # in the last unit

    def left(self, modules: Iterable[nn.Module]) -> list[Tensor]:
        found = {id(each): each for module in modules for _, each in own_parameters(module)}
        return [each for key, each in found.items() if key in self.unclaimed]

    def add(self, parameters: list[Tensor], alone: bool) -> None:
        if not parameters:
            return
        self.unclaimed -= {id(each) for each in parameters}
        size = sum(each.numel() for each in parameters)
        if alone or size > self.room:
            self.units.append([])
            self.room = self.limit
        self.units[-1] += parameters
        self.room = -1 if alone else self.room - size

    def visit(self, module: nn.Module) -> None:
        subtree = list(module.modules())
        parameters, is_apart = self.left(subtree), module in self.apart
        fits = is_apart or sum(each.numel() for each in parameters) <= self.limit
        if fits and self.apart.isdisjoint(subtree[1:]):
            return self.add(parameters, is_apart)
        # These stay whole while its children run, so they should hold nothing else with them.
        self.add(self.left([module]), alone=True)
        for child in module.children():
            self.visit(child)


@dataclass(frozen=True)
class Options:
    strategy: str = "all"
    compute_dtype: torch.dtype | None = None
    offload: bool = False
    units: Sequence[nn.Module] = ()
    unit_size: int | None = None

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise InvalidArgument(
                f"strategy is {self.strategy!r}, but must be one of {list(STRATEGIES)}"
            )
        if self.compute_dtype not in (None, *FLOATS):
            raise InvalidArgument(
                f"compute_dtype is {self.compute_dtype!r}, but must be torch.bfloat16, "
                "torch.float16 or None"
            )
        if self.unit_size is not None and self.unit_size < 1:
            raise InvalidArgument(f"unit_size is {self.unit_size}, but must be 1 element or more")


def fp32_matrices(model: nn.Module) -> set[int]:
    """The ids of those that only Linear and convolution layers own."""
    matrices, others = set[int](), set[int]()
    for module in model.modules():
        for name, each in own_parameters(module):
            is_matrix = name == "weight" and isinstance(module, MATRIX_LAYERS)
            (matrices if is_matrix and each.dtype == torch.float32 else others).add(id(each))
    return matrices - others


def choose_specs(
    model: nn.Module, options: Options, taken: Container[int] = ()
) -> tuple[list[Spec], list[Tensor]]:
    """For the parameters whose ids are not `taken`, in the order of their units."""
    modules = set(model.modules())
    for each in options.units:
        if not isinstance(each, nn.Module) or each not in modules:
            raise InvalidArgument(
                f"units holds a {type(each).__name__} that is no module of the model; give modules "
                "such as model.blocks[0], or leave it out"
            )
    new = [
        (name, each)
        for name, each in model.named_parameters()
        if id(each) not in taken and can_shard(name, each)
    ]
    names = {id(each): name for name, each in new}
    usual = min(sum(each.numel() for _, each in new) // FEWEST_UNITS, LARGEST_UNIT)
    picker = _UnitPicker(names, options.unit_size or usual, options.units)
    picker.visit(model)
    converted = fp32_matrices(model) if options.compute_dtype else set()
    specs = [
        Spec(
            names[id(each)],
            tuple(each.shape),
            memory_order(each),
            # Those of dimensions of 1 too, since PyTorch tells channels-last by them.
            torch.empty_like(each, device="meta").stride(),
            each.dtype,
            options.compute_dtype if id(each) in converted else each.dtype,
            unit,
            frozen=not each.requires_grad,
            offloaded=options.offload and not each.requires_grad,
        )
        for unit, members in enumerate(picker.units)
        for each in members
    ]
    return specs, [each for members in picker.units for each in members]


def describe(specs: Sequence[Spec], strategy: str, **fields: object) -> Any:
    """An ht_shards_desc."""
    parameters = (_abi.ParameterDesc * len(specs))(
        *[
            _abi.ParameterDesc(
                s.elements, CODES[s.dtype], s.unit, s.frozen, CODES[s.compute_dtype], s.offloaded
            )
            for s in specs
        ]
    )
    return _abi.new(
        "shards_desc",
        parameter_count=len(specs),
        parameters=parameters,
        strategy=STRATEGIES[strategy],
        **fields,
    )


def measure(specs: Sequence[Spec], strategy: str, ranks: int) -> Any:
    """An ht_shards_needs."""
    needs, desc = _abi.new("shards_needs"), describe(specs, strategy)
    check(library.ht_shards_measure(ctypes.byref(desc), ranks, ctypes.byref(needs)))
    return needs


def table_of_units(specs: Sequence[Spec]) -> str:
    lines = [f"{'unit':>5}{'elements':>13}{'trainable':>13}  parameters"]
    for unit in range(specs[-1].unit + 1):
        own = [each for each in specs if each.unit == unit]
        trainable = sum(each.elements for each in own if not each.frozen)
        names = own[0].name + (f" to {own[-1].name} ({len(own)})" if len(own) > 1 else "")
        lines.append(f"{unit:5}{sum(each.elements for each in own):13,}{trainable:13,}  {names}")
    return "\n".join(lines)
