"""Sana's transformer, and its autoencoder, AutoencoderDC."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halotile.torch import functional as ops
from halotile.torch.functional import compute_dtype
from halotile.torch.patches.attention import WIDEST_LINEAR_HEAD
from halotile.torch.patches.layers import SILUS, convolve, is_same_3x3, normalise
from halotile.torch.patches.rules import Layer, has_processor, is_plain, replaces, takes, unfusable


def gated_conv_objection(block: Layer) -> str | None:
    if not is_plain(block.nonlinearity, *SILUS):
        return "its activation is not a plain SiLU"
    return unfusable(block, conv_depth="Conv2d")


@replaces("diffusers.GLUMBConv", "SiLU + depthwise convolution, and SwiGLU", gated_conv_objection)
def gated_conv(self: Layer, hidden_states: Tensor) -> Any:
    x = hidden_states
    if gated_conv_objection(self) or not takes(self, x):
        return self._unpatched(x)
    wide = convolve(self.conv_depth, self.conv_inverted(x), act="silu")
    y = self.conv_point(ops.glu(wide.movedim(1, -1), "silu").movedim(-1, 1))
    if self.norm_type == "rms_norm":
        y = self.norm(y.movedim(1, -1)).movedim(-1, 1)
    return y + x if self.residual_connection else y


def block_objection(block: Layer) -> str | None:
    return unfusable(block, norm1="LayerNorm", norm2="LayerNorm")


@replaces("diffusers.SanaTransformerBlock", "residual + LayerNorm + adaLN", block_objection)
def transformer_block(
    self: Layer,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Any = None,
    height: Any = None,
    width: Any = None,
    *others: Any,
    **named: Any,
) -> Any:
    x = hidden_states
    if others or named or block_objection(self) or not takes(self, x):
        return self._unpatched(
            x,
            attention_mask,
            encoder_hidden_states,
            encoder_attention_mask,
            timestep,
            height,
            width,
            *others,
            **named,
        )
    modulation = self.scale_shift_table + timestep.reshape(len(x), 6, -1)
    shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6, dim=1)
    dtype = compute_dtype(x)
    branch, gate = (
        self.attn1(normalise(self.norm1, x, scale=scale1, shift=shift1, dtype=dtype)[0]),
        gate1,
    )
    if self.attn2 is not None:
        x, gate = torch.addcmul(x, gate1, branch), None
        branch = self.attn2(
            x, encoder_hidden_states=encoder_hidden_states, attention_mask=encoder_attention_mask
        )
    normed, x = normalise(
        self.norm2, x, branch=branch, gate=gate, scale=scale2, shift=shift2, dtype=dtype
    )
    image = self.ff(normed.unflatten(1, (height, width)).permute(0, 3, 1, 2))
    return torch.addcmul(x, gate2, image.flatten(2).transpose(1, 2))


def multiscale_objection(layer: Layer) -> str | None:
    if not has_processor(layer, "SanaMultiscaleAttnProcessor2_0") or not is_plain(
        layer.nonlinearity, "ReLU"
    ):
        return "its processor or activation is not the usual one"
    too_wide = layer.attention_head_dim > WIDEST_LINEAR_HEAD
    return f"linear attention takes heads of at most {WIDEST_LINEAR_HEAD}" if too_wide else None


@replaces("diffusers.SanaMultiscaleLinearAttention", "ReLU linear attention", multiscale_objection)
def multiscale_attention(self: Layer, hidden_states: Tensor) -> Any:
    x = hidden_states
    if multiscale_objection(self) or not takes(self, x):
        return self._unpatched(x)
    pixels = x.movedim(1, -1)
    packed = torch.cat([project(pixels) for project in (self.to_q, self.to_k, self.to_v)], dim=-1)
    scales = [block(packed.movedim(-1, 1)).movedim(1, -1) for block in self.to_qkv_multiscale]
    # Whatever made them, each three runs of channels count as one head's q, k and v.
    heads = (
        torch.cat([packed, *scales], dim=-1)
        .flatten(1, 2)
        .unflatten(2, (-1, 3, self.attention_head_dim))
    )
    q, k, v = heads.transpose(1, 2).unbind(3)
    mixed = ops.linear_attention(q, k, v, self.eps).transpose(1, 2).flatten(2)
    y = self.to_out(mixed.unflatten(1, x.shape[2:]))
    y = (
        self.norm_out(y).movedim(-1, 1)
        if self.norm_type == "rms_norm"
        else self.norm_out(y.movedim(-1, 1))
    )
    return y + x if self.residual_connection else y


def up_block_objection(block: Layer) -> str | None:
    reason = unfusable(block, conv="Conv2d")
    is_usual = (
        reason is None
        and block.factor == 2
        and block.interpolation_mode == "nearest"
        and is_same_3x3(block.conv)
    )
    return reason or (
        None if is_usual else "it is not nearest upsampling by 2 and then a 3x3 convolution"
    )


@replaces(
    "diffusers.DCUpBlock2d",
    "upsampling + convolution",
    up_block_objection,
    concerns=lambda block: block.interpolate,
)
def up_block(self: Layer, hidden_states: Tensor) -> Any:
    x = hidden_states
    if up_block_objection(self) or not takes(self, x):
        return self._unpatched(x)
    y = convolve(self.conv, x, upsample=True)
    if not self.shortcut:
        return y
    repeated = x.movedim(1, -1).repeat_interleave(
        self.repeats, dim=-1, output_size=x.shape[1] * self.repeats
    )
    return y + F.pixel_shuffle(repeated.movedim(-1, 1), 2)
