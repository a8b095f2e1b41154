"""Layers of torch.nn, and diffusers' own norms and activations."""

from typing import Any

import torch
from torch import Tensor

from halotile.torch import functional as ops
from halotile.torch.patches.rules import (
    Layer,
    conv_objection,
    is_plain,
    is_swapped,
    replaces,
    takes,
    takes_conv,
)

SILUS = ("SiLU",)
# In half precision, RMSNorm's default was once that dtype's epsilon, and is now fp32's.
_SMALL = torch.full((1,), 2**-7, dtype=torch.bfloat16, device="cpu")
DEFAULT_EPS_IS_FP32S = float(torch.rms_norm(_SMALL, (1,))) > 0.5


def padding_of(conv: Layer) -> Any:
    if conv.padding == "same":
        return [((size - 1) // 2, size // 2) for size in conv.kernel_size]
    return 0 if conv.padding == "valid" else conv.padding


def convolve(conv: Layer, x: Tensor, padding: Any = None, **prologue: Any) -> Tensor:
    padding = padding_of(conv) if padding is None else padding
    return ops.conv2d(
        x,
        conv.weight,
        conv.bias,
        conv.stride,
        padding,
        conv.groups,
        channels_last=conv._halotile_channels_last,
        **prologue,
    )


def is_same_3x3(conv: Layer) -> bool:
    return bool(
        conv.kernel_size == (3, 3)
        and conv.stride == (1, 1)
        and conv.padding == (1, 1)
        and conv.groups == 1
    )


@replaces("torch.Conv2d", "convolution", conv_objection, is_leaf=True)
def conv2d(self: Layer, input: Tensor) -> Any:
    if not takes_conv(self, input):
        return self._unpatched(input)
    return convolve(self, input[None])[0] if input.dim() == 3 else convolve(self, input)


@replaces("torch.Conv3d", "3D convolution", conv_objection, is_leaf=True)
def conv3d(self: Layer, input: Tensor) -> Any:
    if not takes_conv(self, input):
        return self._unpatched(input)
    video = input[None] if input.dim() == 4 else input
    y = ops.conv3d(
        video,
        self.weight,
        self.bias,
        self.stride,
        padding_of(self),
        channels_last=self._halotile_channels_last,
    )
    return y[0] if input.dim() == 4 else y


@replaces("torch.GroupNorm", "GroupNorm", is_leaf=True)
def group_norm(self: Layer, input: Tensor) -> Any:
    if not takes(self, input):
        return self._unpatched(input)
    layout = input.stride(1) == 1 if self._halotile_channels_last else None
    return ops.group_norm(
        input, self.num_groups, self.weight, self.bias, self.eps, channels_last=layout
    )


def row_norm_objection(norm: Layer) -> str | None:
    dims = len(getattr(norm, "normalized_shape", None) or norm.dim)
    return f"it normalises {dims} dimensions, and only one is implemented" if dims != 1 else None


def normalise(norm: Layer, x: Tensor, **fused: Any) -> tuple[Tensor, Tensor]:
    """Any of the swapped row norms, with `fused_norm`'s keywords."""
    eps = norm.eps
    if eps is None:
        eps = torch.finfo(torch.float32 if DEFAULT_EPS_IS_FP32S else x.dtype).eps
    rms = type(norm).__name__ == "RMSNorm"
    return ops.fused_norm(x, norm.weight, getattr(norm, "bias", None), eps, rms=rms, **fused)


@replaces("torch.LayerNorm", "LayerNorm", row_norm_objection, is_leaf=True)
@replaces("torch.RMSNorm", "RMSNorm", row_norm_objection, is_leaf=True)
@replaces("diffusers.FP32LayerNorm", "LayerNorm", row_norm_objection, is_leaf=True)
def row_norm(self: Layer, input: Tensor) -> Any:
    if not takes(self, input) or input.shape[-1] != self.normalized_shape[0]:
        return self._unpatched(input)
    return normalise(self, input)[0]


@replaces("diffusers.RMSNorm", "RMSNorm", row_norm_objection, is_leaf=True)
def rms_norm(self: Layer, hidden_states: Tensor) -> Any:
    if not takes(self, hidden_states):
        return self._unpatched(hidden_states)
    return normalise(self, hidden_states, dtype=None if self.weight is None else self.weight.dtype)[
        0
    ]


@replaces("diffusers.GEGLU", "GEGLU in one pass")
def geglu(self: Layer, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
    if others or named or not takes(self, hidden_states):
        return self._unpatched(hidden_states, *others, **named)
    return ops.glu(self.proj(hidden_states), "gelu")


@replaces("diffusers.SwiGLU", "SwiGLU in one pass")
def swiglu(self: Layer, hidden_states: Tensor) -> Any:
    if not takes(self, hidden_states) or not is_plain(self.activation, *SILUS):
        return self._unpatched(hidden_states)
    return ops.glu(self.proj(hidden_states), "silu")


def doubles(layer: Layer) -> bool:
    return (
        is_plain(layer, "Upsample", "WanUpsample")
        and layer.mode in ("nearest", "nearest-exact")
        and layer.scale_factor in (2, (2, 2))
    )


def fusion_of(first: Layer, second: Layer) -> str | None:
    if is_swapped(first, "GroupNorm") and is_plain(second, *SILUS):
        return "norm"
    if not is_swapped(second, "Conv2d"):
        return None
    if doubles(first) and is_same_3x3(second):
        return "upsample"
    is_padding = is_plain(first, "ZeroPad2d") and min(first.padding) >= 0
    return "pad" if is_padding and second.padding == (0, 0) else None


def has_fusion(chain: Layer) -> bool:
    return any(map(fusion_of, chain, list(chain)[1:]))


@replaces(
    "torch.Sequential", "norm + SiLU, or upsampling or padding + convolution", concerns=has_fusion
)
def sequential(self: Layer, input: Any) -> Any:
    layers, x, index = list(self), input, 0
    while index < len(layers):
        first = layers[index]
        fusion = fusion_of(first, layers[index + 1]) if index + 1 < len(layers) else None
        if fusion is None or not takes(self, x) or (fusion != "norm" and x.dim() != 4):
            x, index = first(x), index + 1
            continue
        if fusion == "norm":
            x = ops.group_norm(x, first.num_groups, first.weight, first.bias, first.eps, "silu")
        elif fusion == "upsample":
            x = convolve(layers[index + 1], x, upsample=True)
        else:
            x = convolve(layers[index + 1], x, (first.padding[2:], first.padding[:2]))
        index += 2
    return x
