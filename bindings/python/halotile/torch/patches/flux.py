"""Flux and its ControlNet."""

from typing import Any

import torch
from torch import Tensor

from halotile.torch.functional import compute_dtype
from halotile.torch.patches.attention import Rope, attend, normalise_and_attend
from halotile.torch.patches.layers import normalise
from halotile.torch.patches.rules import (
    Layer,
    has_processor,
    is_constant,
    note_fallback,
    replaces,
    takes,
    unfusable,
)


def processor_objection(layer: Layer, name: str) -> str | None:
    if not has_processor(layer, name):
        return f"its processor, {type(layer.processor).__name__}, is not one that we know"
    if (
        layer.processor._attention_backend is not None
        or getattr(layer.processor, "_parallel_config", None) is not None
    ):
        return "it has been given an attention backend, or is split over ranks"
    return None


def attention_objection(layer: Layer) -> str | None:
    added = () if layer.added_kv_proj_dim is None else ("norm_added_q", "norm_added_k")
    norms = dict.fromkeys(("norm_q", "norm_k", *added), "RMSNorm")
    return processor_objection(layer, "FluxAttnProcessor") or unfusable(layer, **norms)


def _project(layer: Layer, x: Tensor, is_text: bool) -> tuple[Tensor, Tensor, Tensor]:
    if layer.fused_projections:
        q, k, v = (layer.to_added_qkv if is_text else layer.to_qkv)(x).chunk(3, dim=-1)
    elif is_text:
        q, k, v = layer.add_q_proj(x), layer.add_k_proj(x), layer.add_v_proj(x)
    else:
        q, k, v = layer.to_q(x), layer.to_k(x), layer.to_v(x)
    return q, k, v


def _heads(layer: Layer, x: Tensor, rope: Rope, is_text: bool) -> list[Tensor]:
    """q and k, normalised and rotated, and v."""
    q, k, v = _project(layer, x, is_text)
    norms = (layer.norm_added_q, layer.norm_added_k) if is_text else (layer.norm_q, layer.norm_k)
    heads = q.shape[-1] // layer.head_dim
    return [
        normalise(norms[0], q, rope=rope, heads=heads)[0],
        normalise(norms[1], k, rope=rope, heads=heads)[0],
        v,
    ]


@replaces("diffusers.FluxAttention", "QK-norm + RoPE, and fused attention", attention_objection)
def attention(
    self: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Rope = None,
    **named: Any,
) -> Any:
    x, text, rope = hidden_states, encoder_hidden_states, image_rotary_emb
    is_unusual = named or (text is None) != (self.added_kv_proj_dim is None)
    reason = attention_objection(self) or ("it is given further arguments" if is_unusual else None)
    if reason:
        note_fallback(self, reason)
    if reason or not takes(self, x) or not is_constant(self, attention_mask, *(rope or ())):
        return self._unpatched(x, text, attention_mask, rope, **named)
    if attention_mask is not None and attention_mask.dim() == 2 and len(attention_mask) == len(x):
        attention_mask = attention_mask[:, None, None]  # as diffusers takes it: a row a sample
    if rope is not None:
        rope = rope[0].to(x.device), rope[1].to(x.device)
    if text is None and attention_mask is None:
        q, k, v = _project(self, x, False)
        heads = q.shape[-1] // self.head_dim
        return normalise_and_attend(self, q, k, v, rope, heads, heads)
    if text is None:
        q, k, v = _heads(self, x, rope, False)
        return attend(q, k, v, q.shape[-1] // self.head_dim, attention_mask)
    words = text.shape[1]
    first = _heads(self, text, rope and (rope[0][:words], rope[1][:words]), True)
    second = _heads(self, x, rope and (rope[0][words:], rope[1][words:]), False)
    q, k, v = (torch.cat(pair, dim=1) for pair in zip(first, second, strict=True))
    out = attend(q, k, v, q.shape[-1] // self.head_dim, attention_mask)
    of_text, of_image = out.split([words, x.shape[1]], dim=1)
    return self.to_out[1](self.to_out[0](of_image.contiguous())), self.to_add_out(
        of_text.contiguous()
    )


def modulated_objection(layer: Layer) -> str | None:
    if getattr(layer, "emb", None) is not None:
        return "it embeds its own timesteps"
    kind = type(layer.norm).__name__
    return unfusable(layer, norm=kind if kind in ("FP32LayerNorm", "RMSNorm") else "LayerNorm")


def _modulated(layer: Layer, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if x.dim() != 3 or len(scale) != len(x):
        plain: Tensor = layer.norm(x) * (1 + scale[:, None]) + shift[:, None]
        return plain
    return normalise(
        layer.norm, x, scale=scale, shift=shift, dtype=torch.promote_types(x.dtype, scale.dtype)
    )[0]


@replaces("diffusers.AdaLayerNormZero", "LayerNorm + adaLN", modulated_objection)
def modulated_with_gates(
    self: Layer, x: Tensor, *others: Any, emb: Tensor | None = None, **named: Any
) -> Any:
    if others or named or modulated_objection(self) or not takes(self, x):
        return self._unpatched(x, *others, emb=emb, **named)
    shift, scale, *for_later = self.linear(self.silu(emb)).chunk(6, dim=1)
    return _modulated(self, x, scale, shift), *for_later


@replaces("diffusers.AdaLayerNormZeroSingle", "LayerNorm + adaLN", modulated_objection)
def modulated_with_gate(self: Layer, x: Tensor, emb: Tensor | None = None) -> Any:
    if modulated_objection(self) or not takes(self, x):
        return self._unpatched(x, emb)
    shift, scale, gate = self.linear(self.silu(emb)).chunk(3, dim=1)
    return _modulated(self, x, scale, shift), gate


@replaces("diffusers.AdaLayerNormContinuous", "LayerNorm + adaLN", modulated_objection)
def modulated(self: Layer, x: Tensor, conditioning_embedding: Tensor) -> Any:
    if modulated_objection(self) or not takes(self, x):
        return self._unpatched(x, conditioning_embedding)
    scale, shift = self.linear(self.silu(conditioning_embedding).to(x.dtype)).chunk(2, dim=1)
    return _modulated(self, x, scale, shift)


def block_objection(block: Layer) -> str | None:
    if not has_processor(block.attn, "FluxAttnProcessor"):
        return "its attention has another processor, so its layers run one by one"
    return unfusable(block, norm2="LayerNorm", norm2_context="LayerNorm")


def _feed_forward(
    norm: Layer, layers: Layer, x: Tensor, branch: Tensor, modulation: list[Tensor]
) -> Tensor:
    gate, shift, scale, last_gate = modulation
    normed, x = normalise(
        norm, x, branch=branch, gate=gate, scale=scale, shift=shift, dtype=compute_dtype(branch)
    )
    return torch.addcmul(x, last_gate[:, None], layers(normed))


@replaces("diffusers.FluxTransformerBlock", "gated residual + LayerNorm + adaLN", block_objection)
def double_block(
    self: Layer,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rope = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    *others: Any,
    **named: Any,
) -> Any:
    x, text = hidden_states, encoder_hidden_states
    is_unusual = others or named or not len(x) == len(text) == len(temb)
    if is_unusual or block_objection(self) or not takes(self, x):
        return self._unpatched(
            x, text, temb, image_rotary_emb, joint_attention_kwargs, *others, **named
        )
    normed, *modulation = self.norm1(x, emb=temb)
    normed_text, *text_modulation = self.norm1_context(text, emb=temb)
    branch, text_branch = self.attn(
        hidden_states=normed,
        encoder_hidden_states=normed_text,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    x = _feed_forward(self.norm2, self.ff, x, branch, modulation)
    text = _feed_forward(self.norm2_context, self.ff_context, text, text_branch, text_modulation)
    return text.clip(-65504, 65504) if text.dtype == torch.float16 else text, x
