"""How a replacement is declared, and the checks that it makes at each call.

A fused block reads its children's weights without calling them. LoRA, hooks or a new attention
processor may arrive after `patch`, so it looks at them each time. If they have changed, it calls
`_unpatched`, the original method, in which the children that are still ours run one by one.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from halotile.torch._adapter import DEVICE_TYPES, device_objection
from halotile.torch._op import unserved_transform

Layer = Any  # diffusers is not imported, so its classes are known by their names
Method = TypeVar("Method", bound=Callable[..., Any])
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class Rule:
    summary: str
    replacement: Callable[..., Any]
    method: str
    objection: Callable[[Layer], str | None]  # why this layer cannot be swapped
    concerns: Callable[[Layer], bool]  # whether there is anything to swap or to report
    is_leaf: bool


RULES: dict[tuple[str, str], Rule] = {}


def replaces(
    name: str,
    summary: str,
    objection: Callable[[Layer], str | None] = lambda _: None,
    method: str = "forward",
    concerns: Callable[[Layer], bool] = lambda _: True,
    is_leaf: bool = False,
) -> Callable[[Method], Method]:
    """`name` is a package and a class, such as "torch.Conv2d"."""

    def register(replacement: Method) -> Method:
        package, kind = name.split(".")
        RULES[package, kind] = Rule(summary, replacement, method, objection, concerns, is_leaf)
        return replacement

    return register


def is_ours(layer: Layer) -> bool:
    return "_halotile_original" in type(layer).__dict__


def why_not_plain(layer: Layer) -> str | None:
    if (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    ):
        return "it has hooks"
    own = layer.__dict__.get("forward")
    return (
        None
        if own is None or getattr(own, "is_transparent", False)
        else "its forward is overridden"
    )


def is_plain(layer: Layer, *names: str) -> bool:
    """Whether it is of one of these classes, and calling it would do no more than that class
    does."""
    kind = type(layer)
    return (
        kind.__name__ in names
        and kind.__module__.startswith(("torch.nn.", "diffusers."))
        and why_not_plain(layer) is None
    )


def conv_objection(conv: Layer) -> str | None:
    if max(conv.dilation) > 1:
        return f"dilation {conv.dilation} is not implemented"
    if conv.padding_mode != "zeros":
        return f"padding_mode {conv.padding_mode!r} is not implemented"
    if "_conv_forward" in conv.__dict__:
        return "its _conv_forward is overridden"
    if len(conv.kernel_size) == 3 and conv.groups > 1:
        return "groups are not implemented in 3D"
    return "it has no channels" if conv.in_channels * conv.out_channels == 0 else None


def is_swapped(layer: Layer, *names: str) -> bool:
    """A convolution's options may change after `patch`, as for seamless tiling."""
    return (
        is_plain(layer, *names)
        and hasattr(layer, "_halotile_original")
        and not (isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d) and conv_objection(layer))
    )


def unfusable(block: Layer, **kinds: str) -> str | None:
    """Names the first of these children that is present and not ours, as it should be."""
    for name, kind in kinds.items():
        child = getattr(block, name)
        if child is not None and not is_swapped(child, kind):
            return f"its {name} is wrapped, hooked or left alone, so its layers run one by one"
    return None


def has_processor(attention: Layer, name: str) -> bool:
    kind = type(attention.processor)
    return kind.__name__ == name and kind.__module__.startswith("diffusers.")


def note_fallback(layer: Layer, reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"halotile: a {type(layer).__name__} runs in PyTorch, since {reason}", stacklevel=2
        )


def takes(layer: Layer, x: Tensor) -> bool:
    """Whether our kernels can run on x. If not, it warns."""
    reason = None
    if x.dtype not in FLOATS or x.is_nested or not (x.device.type in DEVICE_TYPES or x.is_meta):
        reason = f"its input is {x.dtype} on {x.device.type}" + ", and nested" * x.is_nested
    elif not torch.compiler.is_compiling():
        reason = unserved_transform() or device_objection(x.device)
    if reason:
        note_fallback(layer, reason)
    return not reason


def takes_conv(conv: Layer, x: Tensor) -> bool:
    if reason := conv_objection(conv):
        note_fallback(conv, reason)
    return not reason and takes(conv, x)


def is_constant(layer: Layer, *tensors: Tensor | None) -> bool:
    """Masks and rotations get no gradient from our kernels."""
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            note_fallback(layer, "a mask or a rotation requires a gradient")
            return False
    return True
