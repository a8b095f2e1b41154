"""Swaps a model's layers for ours, in place, by giving each a subclass with another forward."""

import copy
import importlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

from torch import nn

from halotile.torch.patches import RULES, Rule, is_ours, why_not_plain

# Their code is known to work on channels-last activations, and to gain by them.
CHANNELS_LAST_MODELS = {
    "UNet2DModel",
    "UNet2DConditionModel",
    "ControlNetModel",
    "AutoencoderKL",
    "AutoencoderDC",
    "AutoencoderKLWan",
    "SanaTransformer2DModel",
    "WanTransformer3DModel",
}
# What these make leaves the model, and the caller may count on its layout.
LAST_LAYERS = ("conv_out", "quant_conv")


@dataclass
class Report:
    """By each layer's name in the model: what was swapped in, or why it was left alone. Layers that
    halotile has no kernel for, such as Linear, are in neither."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"swapped {len(self.swapped)} layers, and left {len(self.left)}"]
        lines += [f"  {count:4} x {what}" for what, count in Counter(self.swapped.values()).items()]
        for reason, count in Counter(self.left.values()).items():
            first = next(name for name, each in self.left.items() if each == reason)
            lines.append(
                f"  left {first or 'the model'}{f' and {count - 1} more' if count > 1 else ''}: "
                f"{reason}"
            )
        return "\n".join(lines)


def _rule_of(kind: type) -> Rule | None:
    return RULES.get((kind.__module__.partition(".")[0], kind.__name__))


def _blank(original: type) -> nn.Module:
    kind = _patched_class(original)
    blank: nn.Module = kind.__new__(kind)
    return blank


def _reduce(self: Any, protocol: int) -> Any:
    """Pickle finds a class by its name, which here belongs to the original."""
    return _blank, (self._halotile_original,), self.__dict__


def _until_unpatched(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Offloading and casting hooks keep the bound method that they found, even past `unpatch`."""

    @wraps(ours)
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        if getattr(self, "_halotile_is_on", False):
            return ours(self, *arguments, **named)
        return theirs(self, *arguments, **named)

    return method


def _register_block(kind: type, original: type) -> None:
    """diffusers' caches and layer skipping look a block up by its exact class."""
    if original.__module__.startswith("diffusers.models.transformers."):
        with suppress(ImportError, AttributeError, ValueError):
            registry = importlib.import_module("diffusers.hooks._helpers").TransformerBlockRegistry
            registry.register(kind, copy.copy(registry.get(original)))


@cache
def _patched_class(original: Any) -> Any:
    rule = _rule_of(original)
    assert rule is not None
    members = {
        rule.method: _until_unpatched(rule.replacement, getattr(original, rule.method)),
        "_halotile_is_on": True,
        "_unpatched": getattr(original, rule.method),
        "_halotile_original": original,
        "_halotile_channels_last": None,  # for a layer that is made from this class, as LoRA's are
        "__reduce_ex__": _reduce,
        "__module__": original.__module__,
    }
    # It keeps the name, since libraries pick layers by that.
    kind = type(original)(original.__name__, (original,), members)
    _register_block(kind, original)
    return kind


def _channels_last_layers(model: nn.Module) -> set[nn.Module]:
    known = (
        each
        for each in model.modules()
        if type(each).__module__.startswith("diffusers.")
        and type(each).__name__ in CHANNELS_LAST_MODELS
    )
    return {layer for each in known for layer in each.modules()}


def patch(model: nn.Module) -> Report:
    """Swaps halotile's fused ops into the model, in place. Its parameters stay as they are.

    A layer with options that we do not implement, with hooks or with a forward of its own is left
    alone. Call this again at any time for a fresh report.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a torch.nn.Module; of a pipeline, "
            "patch its unet, transformer or vae"
        )
    unpatch(model)
    report = Report()
    channels_last = _channels_last_layers(model)
    # Children first, since a block is fused only if they are ours.
    for name, layer in reversed(list(model.named_modules())):
        kind: Any = type(layer)
        rule = _rule_of(kind)
        if rule is None:
            base = next(
                (each for each in kind.__mro__ if (found := _rule_of(each)) and found.is_leaf), None
            )
            if base is not None:
                report.left[name] = (
                    f"{kind.__name__} is a subclass of {base.__name__}, and may compute "
                    "something else"
                )
        elif not rule.concerns(layer):
            continue
        elif reason := why_not_plain(layer) or rule.objection(layer):
            report.left[name] = f"{kind.__name__}: {reason}"
        else:
            layer.__class__ = _patched_class(kind)
            layout = not name.endswith(LAST_LAYERS) if layer in channels_last else None
            layer.__dict__["_halotile_channels_last"] = layout
            report.swapped[name] = f"{kind.__name__}: {rule.summary}"
    return Report(dict(reversed(report.swapped.items())), dict(reversed(report.left.items())))


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    for layer in model.modules():
        if is_ours(layer):
            layer.__class__ = type(layer).__bases__[0]
            layer.__dict__.pop("_halotile_channels_last", None)
        elif hasattr(layer, "_halotile_original"):  # its class has since been derived from ours
            layer.__dict__["_halotile_is_on"] = False
