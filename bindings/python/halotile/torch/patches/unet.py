"""The convolutional blocks of diffusers' UNets and of AutoencoderKL."""

from typing import Any

from torch import Tensor

from halotile.torch import functional as ops
from halotile.torch.functional import code_of, compute_dtype
from halotile.torch.patches.layers import SILUS, convolve, is_same_3x3
from halotile.torch.patches.rules import (
    Layer,
    is_plain,
    replaces,
    takes,
    unfusable,
)


def resnet_objection(block: Layer) -> str | None:
    if (
        block.upsample is not None
        or block.downsample is not None
        or (block.time_emb_proj is not None and block.time_embedding_norm != "default")
    ):
        return "it resamples or has a scale-shift embedding, so its layers run one by one"
    if not is_plain(block.nonlinearity, *SILUS) or not is_plain(block.dropout, "Dropout"):
        return "its activation or its dropout is unusual, so its layers run one by one"
    if block.dropout.p > 0 and block.training:
        return "it trains with dropout, so its layers run one by one"
    if reason := unfusable(
        block,
        norm1="GroupNorm",
        norm2="GroupNorm",
        conv1="Conv2d",
        conv2="Conv2d",
        conv_shortcut="Conv2d",
    ):
        return reason
    is_usual = (
        is_same_3x3(block.conv1) and is_same_3x3(block.conv2) and block.norm1.eps == block.norm2.eps
    )
    return None if is_usual else "its layers have been altered, so they run one by one"


@replaces(
    "diffusers.ResnetBlock2D",
    "norms + SiLU + convolutions + embedding + residual",
    resnet_objection,
)
def resnet(
    self: Layer, input_tensor: Tensor, temb: Tensor | None, *others: Any, **named: Any
) -> Any:
    x, projection = input_tensor, self.time_emb_proj
    if (
        others
        or named
        or (projection is None) != (temb is None)
        or resnet_objection(self)
        or not takes(self, x)
    ):
        return self._unpatched(x, temb, *others, **named)
    if temb is not None:
        temb = projection(temb if self.skip_time_act else self.nonlinearity(temb))
        temb = temb if len(temb) == len(x) else temb.expand(len(x), -1)
    norm1, conv1, norm2, conv2, shortcut = (
        self.norm1,
        self.conv1,
        self.norm2,
        self.conv2,
        self.conv_shortcut,
    )
    inputs: tuple[Any, ...] = (
        x,
        temb,
        norm1.weight,
        norm1.bias,
        conv1.weight,
        conv1.bias,
        norm2.weight,
        norm2.bias,
        conv2.weight,
        conv2.bias,
    )
    inputs += (None, None) if shortcut is None else (shortcut.weight, shortcut.bias)
    channels_last = self._halotile_channels_last or ops.is_channels_last(x)
    options = (
        code_of(compute_dtype(x, inputs[4])),
        int(channels_last),
        norm1.num_groups,
        norm2.num_groups,
    )
    y = ops.resnet_op(inputs, options, norm1.eps)[0]
    return y if self.output_scale_factor == 1 else y / self.output_scale_factor


def upsample_objection(block: Layer) -> str | None:
    if (
        not block.use_conv
        or block.use_conv_transpose
        or block.name != "conv"
        or not block.interpolate
        or block.norm is not None
    ):
        return "it is not nearest upsampling and then a convolution"
    return unfusable(block, conv="Conv2d") or (
        None if is_same_3x3(block.conv) else "its kernel is not 3x3"
    )


@replaces("diffusers.Upsample2D", "upsampling + convolution", upsample_objection)
def upsample(
    self: Layer, hidden_states: Tensor, output_size: Any = None, *others: Any, **named: Any
) -> Any:
    x = hidden_states
    doubles = output_size is None or tuple(output_size) == (2 * x.shape[2], 2 * x.shape[3])
    if others or named or not doubles or upsample_objection(self) or not takes(self, x):
        return self._unpatched(x, output_size, *others, **named)
    return convolve(self.conv, x, upsample=True)


def pads_apart(block: Layer) -> bool:
    return bool(block.use_conv and block.padding == 0 and block.norm is None)


@replaces(
    "diffusers.Downsample2D",
    "padding + convolution",
    lambda block: unfusable(block, conv="Conv2d"),
    concerns=pads_apart,
)
def downsample(self: Layer, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
    if others or named or unfusable(self, conv="Conv2d") or not takes(self, hidden_states):
        return self._unpatched(hidden_states, *others, **named)
    return convolve(self.conv, hidden_states, (0, 1, 0, 1))
