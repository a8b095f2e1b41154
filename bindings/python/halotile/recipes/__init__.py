"""Each differentiable op as two programs, forward and backward, in PyTorch's logical shapes.

A recipe sees only shapes, strides and dtypes. What its backward reads is what gets saved.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from halotile._program import Builder, Ref

Refs = Sequence[Ref | None]


class Tensors:
    """Refs by name; an absent one is None."""

    def __init__(self, names: Sequence[str], refs: Refs) -> None:
        self.__dict__.update(zip(names, refs, strict=True))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


class Recipe(ABC):
    name: ClassVar[str]
    inputs: ClassVar[str]
    results: ClassVar[str]  # the outputs that have gradients
    extras: ClassVar[str] = ""  # those that only backward needs

    def __init__(self, builder: Builder, options: Sequence[int], number: float) -> None:
        self.b = builder
        self.options = options
        self.number = number  # eps, or a scale

    @abstractmethod
    def forward(self, t: Tensors) -> Refs:
        """Returns the results, then the extras."""

    @abstractmethod
    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        """`t` has the inputs, the outputs, and dNAME for each result. Returns gradients by
        input."""
