"""Wan's transformer, and its video autoencoder."""

from typing import Any

import torch
from torch import Tensor

from halotile.torch import functional as ops
from halotile.torch.functional import compute_dtype
from halotile.torch.patches.attention import attend
from halotile.torch.patches.flux import Rope, processor_objection
from halotile.torch.patches.layers import conv_objection, normalise
from halotile.torch.patches.rules import (
    Layer,
    is_constant,
    note_fallback,
    replaces,
    takes,
    unfusable,
)

TEXT_TOKENS = 512  # Wan puts an image's tokens before this many


def attention_objection(layer: Layer) -> str | None:
    if layer.fused_projections:
        return "its projections have been fused"
    return processor_objection(layer, "WanAttnProcessor") or unfusable(
        layer, norm_q="RMSNorm", norm_k="RMSNorm"
    )


def _table(values: Tensor, first: int) -> Tensor:
    """[1, L, 1, dim] as [L, dim]. Wan reads one value of each pair."""
    return values[0, :, 0, first::2].float().repeat_interleave(2, dim=-1)


@replaces("diffusers.WanAttention", "QK-norm + RoPE, and fused attention", attention_objection)
def attention(
    self: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Rope = None,
    **named: Any,
) -> Any:
    x, context = hidden_states, encoder_hidden_states
    is_unusual = named or attention_mask is not None or (rotary_emb and len(rotary_emb[0]) != 1)
    reason = attention_objection(self) or (
        "it is given a mask or further arguments" if is_unusual else None
    )
    if reason:
        note_fallback(self, reason)
    if reason or not takes(self, x) or not is_constant(self, *(rotary_emb or ())):
        return self._unpatched(x, context, attention_mask, rotary_emb, **named)
    rope = rotary_emb and (_table(rotary_emb[0], 0), _table(rotary_emb[1], 1))
    context = x if context is None else context
    q = normalise(self.norm_q, self.to_q(x), rope=rope)[0]
    of_image = None
    if self.add_k_proj is not None:
        image, context = context[:, :-TEXT_TOKENS], context[:, -TEXT_TOKENS:]
        of_image = attend(
            q, self.norm_added_k(self.add_k_proj(image)), self.add_v_proj(image), self.heads
        )
    out = attend(
        q, normalise(self.norm_k, self.to_k(context), rope=rope)[0], self.to_v(context), self.heads
    )
    return self.to_out[1](self.to_out[0](out if of_image is None else out + of_image))


def block_objection(block: Layer) -> str | None:
    return unfusable(block, norm1="FP32LayerNorm", norm2="FP32LayerNorm", norm3="FP32LayerNorm")


@replaces("diffusers.WanTransformerBlock", "gated residual + LayerNorm + adaLN", block_objection)
def transformer_block(
    self: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Rope,
    *others: Any,
    **named: Any,
) -> Any:
    x = hidden_states
    is_by_sample = temb.dim() == 3 and len(temb) == len(x)
    if others or named or not is_by_sample or block_objection(self) or not takes(self, x):
        return self._unpatched(x, encoder_hidden_states, temb, rotary_emb, *others, **named)
    shift1, scale1, gate1, shift3, scale3, gate3 = (self.scale_shift_table + temb.float()).chunk(
        6, dim=1
    )
    dtypes = {"dtype": compute_dtype(x), "sum_dtype": x.dtype}
    branch = self.attn1(
        normalise(self.norm1, x, scale=scale1, shift=shift1, **dtypes)[0], None, None, rotary_emb
    )
    normed, x = normalise(self.norm2, x, branch=branch, gate=gate1, **dtypes)
    branch = self.attn2(normed, encoder_hidden_states, None, None)
    normed, x = normalise(self.norm3, x, branch=branch, scale=scale3, shift=shift3, **dtypes)
    return torch.addcmul(x, gate3, self.ffn(normed)).type_as(x)


@replaces("diffusers.WanCausalConv3d", "causal 3D convolution", conv_objection, is_leaf=True)
def causal_conv(self: Layer, x: Tensor, cache_x: Tensor | None = None) -> Any:
    left, right, top, bottom, front, back = self._padding
    earlier = 0 if cache_x is None or front == 0 else cache_x.shape[2]
    if earlier > front or not takes(self, x):
        return self._unpatched(x, cache_x)
    if cache_x is not None and earlier > 0:
        x = torch.cat([cache_x.to(x.device).movedim(1, -1), x.movedim(1, -1)], dim=1).movedim(-1, 1)
    padding = (front - earlier, back, top, bottom, left, right)
    return ops.conv3d(
        x, self.weight, self.bias, self.stride, padding, channels_last=self._halotile_channels_last
    )


@replaces("diffusers.WanRMS_norm", "RMSNorm", is_leaf=True)
def rms_norm(self: Layer, x: Tensor) -> Any:
    if not takes(self, x):
        return self._unpatched(x)
    dim = 1 if self.channel_first else -1
    bias = self.bias.flatten() if isinstance(self.bias, Tensor) else None
    # It divides by the length, or by 1e-12 if that is more.
    eps = 1e-24 / self.scale**2
    dtype = torch.promote_types(x.dtype, self.gamma.dtype)
    return ops.fused_norm(
        x.movedim(dim, -1), self.gamma.flatten(), bias, eps, rms=True, dtype=dtype
    )[0].movedim(-1, dim)


@replaces("diffusers.WanAttentionBlock", "fused attention")
def frame_attention(self: Layer, x: Tensor) -> Any:
    if not takes(self, x):
        return self._unpatched(x)
    frames = x.transpose(1, 2).flatten(0, 1)
    q, k, v = self.to_qkv(self.norm(frames)).flatten(2).transpose(1, 2).chunk(3, dim=-1)
    mixed = attend(q, k, v, 1).transpose(1, 2).unflatten(2, x.shape[3:])
    return self.proj(mixed).unflatten(0, (len(x), -1)).transpose(1, 2) + x
