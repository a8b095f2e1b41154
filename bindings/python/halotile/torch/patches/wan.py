"""Wan's transformer, and its video autoencoder."""

from typing import Any

import torch
from torch import Tensor

from halotile.torch import functional as ops
from halotile.torch.functional import compute_dtype
from halotile.torch.patches.attention import Rope, attend, normalise_and_attend
from halotile.torch.patches.flux import processor_objection
from halotile.torch.patches.layers import SILUS, normalise
from halotile.torch.patches.rules import (
    Layer,
    conv_objection,
    is_constant,
    is_plain,
    note_fallback,
    replaces,
    takes,
    takes_conv,
    unfusable,
)

TEXT_TOKENS = 512  # Wan puts an image's tokens before this many
CACHED_FRAMES = 2


def attention_objection(layer: Layer) -> str | None:
    if layer.fused_projections:
        return "its projections have been fused"
    return processor_objection(layer, "WanAttnProcessor") or unfusable(
        layer, norm_q="RMSNorm", norm_k="RMSNorm"
    )


def _table(values: Tensor, first: int) -> Tensor:
    """[1, L, 1, dim] as [L, dim]. Wan reads one value of each pair. All blocks are given the same
    tensor, so the table stays with it."""
    kept: dict[str, Tensor] = {} if torch.compiler.is_compiling() else values.__dict__
    if "_halotile_table" not in kept:
        kept["_halotile_table"] = values[0, :, 0, first::2].float().repeat_interleave(2, dim=-1)
    return kept["_halotile_table"]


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
    q = self.to_q(x)
    if self.add_k_proj is None:
        out = normalise_and_attend(
            self, q, self.to_k(context), self.to_v(context), rope, self.heads, 1
        )
    else:
        q = normalise(self.norm_q, q, rope=rope)[0]
        image, text = context[:, :-TEXT_TOKENS], context[:, -TEXT_TOKENS:]
        k = normalise(self.norm_k, self.to_k(text), rope=rope)[0]
        out = attend(q, k, self.to_v(text), self.heads) + attend(
            q, self.norm_added_k(self.add_k_proj(image)), self.add_v_proj(image), self.heads
        )
    return self.to_out[1](self.to_out[0](out))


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


def convolve_after(
    conv: Layer, x: Tensor, earlier: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    """The frames of an earlier chunk take the place of padding."""
    left, right, top, bottom, front, back = conv._padding
    if earlier is not None and front > 0:
        x = torch.cat([earlier.to(x.device).movedim(1, -1), x.movedim(1, -1)], dim=1).movedim(-1, 1)
        front -= earlier.shape[2]
    return ops.conv3d(
        x[:, :, -front:] if front < 0 else x,
        conv.weight,
        conv.bias,
        conv.stride,
        (max(front, 0), back, top, bottom, left, right),
        residual=residual,
        channels_last=conv._halotile_channels_last,
    )


@replaces("diffusers.WanCausalConv3d", "causal 3D convolution", conv_objection, is_leaf=True)
def causal_conv(self: Layer, x: Tensor, cache_x: Tensor | None = None) -> Any:
    return convolve_after(self, x, cache_x) if takes_conv(self, x) else self._unpatched(x, cache_x)


def residual_block_objection(block: Layer) -> str | None:
    if not is_plain(block.nonlinearity, *SILUS):
        return "its activation is unusual, so its layers run one by one"
    return unfusable(block, conv1="WanCausalConv3d", conv2="WanCausalConv3d")


def swap_cached_frames(x: Tensor, cache: list[Any] | None, position: list[int]) -> Tensor | None:
    """Leaves the latest frames for the next chunk, and returns those that the last one left."""
    if cache is None:
        return None
    earlier: Tensor | None = cache[position[0]]
    latest = x[:, :, -CACHED_FRAMES:].clone()
    if earlier is not None and latest.shape[2] < CACHED_FRAMES:
        latest = torch.cat([earlier[:, :, -1:].to(x.device), latest], dim=2)
    cache[position[0]] = latest
    position[0] += 1
    return earlier


@replaces(
    "diffusers.WanResidualBlock", "causal 3D convolution + residual", residual_block_objection
)
def residual_block(
    self: Layer, x: Tensor, feat_cache: list[Any] | None = None, feat_idx: Any = None
) -> Any:
    has_position = {} if feat_idx is None else {"feat_idx": feat_idx}
    if (
        (feat_cache is not None and not has_position)
        or residual_block_objection(self)
        or not takes(self, x)
    ):
        return self._unpatched(x, feat_cache, **has_position)
    shortcut = self.conv_shortcut(x)
    x = self.nonlinearity(self.norm1(x))
    x = convolve_after(self.conv1, x, swap_cached_frames(x, feat_cache, feat_idx))
    x = self.dropout(self.nonlinearity(self.norm2(x)))
    earlier = swap_cached_frames(x, feat_cache, feat_idx)
    if shortcut.dtype != compute_dtype(x):  # the sum keeps the wider one
        return convolve_after(self.conv2, x, earlier) + shortcut
    return convolve_after(self.conv2, x, earlier, shortcut)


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
