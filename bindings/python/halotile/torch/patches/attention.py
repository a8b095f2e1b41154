"""diffusers' Attention, which UNets, AutoencoderKL and Sana use."""

from typing import Any

import torch
from torch import Tensor

from halotile.torch import functional as ops
from halotile.torch.functional import code_of, compute_dtype
from halotile.torch.patches.layers import normalise
from halotile.torch.patches.rules import (
    Layer,
    has_processor,
    is_constant,
    note_fallback,
    replaces,
    takes,
)

WIDEST_LINEAR_HEAD = 64
Rope = tuple[Tensor, Tensor] | None


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """Over [batch, length, heads * dim]."""
    out: Tensor = ops.attention_op((q, k, v, mask), (code_of(compute_dtype(q)), heads, 0))[0]
    return out


def normalise_and_attend(
    layer: Layer, q: Tensor, k: Tensor, v: Tensor, rope: Rope, heads: int, parts: int
) -> Tensor:
    """With the layer's RMSNorms, each over that many parts of a row."""
    first, second = layer.norm_q, layer.norm_k
    if not first.eps or first.eps != second.eps or type(first).__module__.startswith("diffusers"):
        q, k = (
            normalise(norm, x, rope=rope, heads=parts)[0] for norm, x in ((first, q), (second, k))
        )
        return attend(q, k, v, heads)
    inputs = (q, k, v, first.weight, second.weight, *(rope or (None, None)))
    out: Tensor = ops.normed_attention_op(
        inputs, (code_of(compute_dtype(q)), heads, parts), first.eps
    )[0]
    return out


def by_head(layer: Layer, mask: Tensor | None, batch: int, keys: int) -> Tensor | None:
    if mask is None:
        return None
    if mask.dim() == 3 and mask.shape[0] == batch and mask.shape[2] == keys:
        return mask[:, None]
    mask = layer.prepare_attention_mask(mask, keys, batch)
    return mask.view(batch, layer.heads, -1, mask.shape[-1])


def attention_objection(layer: Layer) -> str | None:
    if has_processor(layer, "SanaLinearAttnProcessor2_0"):
        too_wide = layer.inner_dim > WIDEST_LINEAR_HEAD * layer.heads
        return f"linear attention takes heads of at most {WIDEST_LINEAR_HEAD}" if too_wide else None
    if has_processor(layer, "SanaAttnProcessor2_0"):
        return None
    if not has_processor(layer, "AttnProcessor2_0"):
        return f"its processor, {type(layer.processor).__name__}, is not one that we know"
    if (
        layer.spatial_norm is not None
        or layer.norm_cross
        or layer.norm_q is not None
        or layer.norm_k is not None
    ):
        return "its spatial, cross or query norm is not implemented"
    return None


@replaces("diffusers.Attention", "fused attention", attention_objection)
def attention(
    self: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **named: Any,
) -> Any:
    x, mask = hidden_states, attention_mask
    # Its only use of a temb is the spatial norm.
    reason = attention_objection(self) or (
        "it is given further arguments" if named.keys() - {"temb"} else None
    )
    if reason:
        note_fallback(self, reason)
    if reason or not takes(self, x) or not is_constant(self, mask):
        return self._unpatched(x, encoder_hidden_states, mask, **named)

    is_general = has_processor(self, "AttnProcessor2_0")
    tokens = x
    if is_general and self.group_norm is not None:
        tokens = (
            self.group_norm(x)
            if x.dim() == 4
            else self.group_norm(x.transpose(1, 2)).transpose(1, 2)
        )
    if x.dim() == 4:
        tokens = tokens.flatten(2).transpose(1, 2)
    context = tokens if encoder_hidden_states is None else encoder_hidden_states
    q, k, v = self.to_q(tokens), self.to_k(context), self.to_v(context)
    if self.norm_q is not None:
        q = self.norm_q(q)
    if self.norm_k is not None:
        k = self.norm_k(k)

    if has_processor(self, "SanaLinearAttnProcessor2_0"):
        out = ops.linear_attention_op((q, k, v), (code_of(compute_dtype(x)), self.heads))[0]
        out = self.to_out[1](self.to_out[0](out))
        return out.clip(-65504, 65504) if x.dtype == torch.float16 else out
    mask = by_head(self, mask, len(q), k.shape[1])
    out = self.to_out[1](self.to_out[0](attend(q, k, v, self.heads, mask)))
    if x.dim() == 4:
        out = out.transpose(1, 2).unflatten(2, x.shape[2:])
    if is_general and self.residual_connection:
        out = out + x
    return out if self.rescale_output_factor == 1 else out / self.rescale_output_factor
