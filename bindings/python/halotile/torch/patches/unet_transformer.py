"""The transformer blocks inside diffusers' UNets."""

from typing import Any

from torch import Tensor

from halotile.torch import functional as ops
from halotile.torch._op import PLAIN
from halotile.torch.functional import compute_dtype
from halotile.torch.patches.attention import by_head
from halotile.torch.patches.rules import (
    FLOATS,
    Layer,
    has_processor,
    is_plain,
    is_swapped,
    replaces,
    takes,
)


def is_idle(dropout: Layer) -> bool:
    return is_plain(dropout, "Dropout") and not (dropout.p > 0 and dropout.training)


def are_linear(*layers: Layer) -> bool:
    """Quantising and sharding libraries leave the class, and change the weight's."""
    return all(
        is_plain(each, "Linear") and type(each.weight) in PLAIN and each.weight.dtype in FLOATS
        for each in layers
    )


def attend_and_add(
    norm: Layer, layer: Layer, x: Tensor, text: Tensor | None, mask: Tensor | None
) -> Any:
    if (
        x.dtype == compute_dtype(x)
        and is_swapped(norm, "LayerNorm")
        and is_swapped(layer, "Attention")
        and has_processor(layer, "AttnProcessor2_0")
        and layer.group_norm is None
        and not layer.residual_connection
        and layer.rescale_output_factor == 1
        and (text is None or (text.dim() == 3 and len(text) == len(x)))
        and (mask is None or not mask.requires_grad)
    ):
        q, k, v, (out, dropout) = layer.to_q, layer.to_k, layer.to_v, layer.to_out
        if are_linear(q, k, v, out) and is_idle(dropout) and not layer.use_bias:
            mask = by_head(layer, mask, len(x), (x if text is None else text).shape[1])
            inputs = (
                x,
                text,
                mask,
                norm.weight,
                norm.bias,
                q.weight,
                k.weight,
                v.weight,
                out.weight,
                out.bias,
            )
            return ops.attention_sublayer_op(inputs, (layer.heads,), norm.eps)[0]
    return layer(norm(x), encoder_hidden_states=text, attention_mask=mask) + x


def feed_forward_and_add(norm: Layer, layer: Layer, x: Tensor) -> Any:
    if (
        x.dtype == compute_dtype(x)
        and is_swapped(norm, "LayerNorm")
        and is_plain(layer, "FeedForward")
    ):
        gated, dropout, last, *others = layer.net
        if (
            is_swapped(gated, "GEGLU")
            and are_linear(first := gated.proj, last)
            and is_idle(dropout)
            and not others
        ):
            inputs = x, norm.weight, norm.bias, first.weight, first.bias, last.weight, last.bias
            return ops.geglu_sublayer_op(inputs, (), norm.eps)[0]
    return layer(norm(x)) + x


def transformer_objection(block: Layer) -> str | None:
    if (
        block.norm_type != "layer_norm"
        or block.pos_embed is not None
        or block.attn2 is None
        or block._chunk_size is not None
    ):
        return "it is not the usual block of three LayerNorms, so its layers run one by one"
    return None


def first_objection(block: Layer) -> str | None:
    """Later, each sublayer decides for itself."""
    if reason := transformer_objection(block):
        return reason
    if are_linear(block.attn1.to_q) or are_linear(block.attn2.to_q) or are_linear(block.ff.net[2]):
        return None
    return "its Linear layers are wrapped or hooked, so its layers run one by one"


@replaces(
    "diffusers.BasicTransformerBlock",
    "LayerNorm + attention or GEGLU + Linear layers + residual",
    first_objection,
)
def transformer_block(
    self: Layer,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Tensor | None = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    *others: Any,
    **named: Any,
) -> Any:
    x, text = hidden_states, encoder_hidden_states
    is_unusual = (
        cross_attention_kwargs
        or x.dim() != 3
        or named.keys() - {"class_labels", "added_cond_kwargs"}
    )
    if is_unusual or transformer_objection(self) or not takes(self, x):
        return self._unpatched(
            x,
            attention_mask,
            text,
            encoder_attention_mask,
            timestep,
            cross_attention_kwargs,
            *others,
            **named,
        )
    x = attend_and_add(
        self.norm1, self.attn1, x, text if self.only_cross_attention else None, attention_mask
    )
    x = attend_and_add(self.norm2, self.attn2, x, text, encoder_attention_mask)
    return feed_forward_and_add(self.norm3, self.ff, x)


@replaces(
    "diffusers.Transformer2DModel",
    "stays channels-last",
    method="_get_output_for_continuous_inputs",
    concerns=lambda model: model.is_input_continuous,
)
def tokens_to_image(
    self: Layer,
    hidden_states: Tensor,
    residual: Tensor,
    batch_size: int,
    height: int,
    width: int,
    inner_dim: int,
) -> Any:
    if not self._halotile_channels_last:
        return self._unpatched(hidden_states, residual, batch_size, height, width, inner_dim)
    tokens = self.proj_out(hidden_states) if self.use_linear_projection else hidden_states
    image = tokens.unflatten(1, (height, width)).permute(0, 3, 1, 2)
    return (image if self.use_linear_projection else self.proj_out(image)) + residual
