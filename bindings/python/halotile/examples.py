"""Random inputs for diffusers' models, to compare and to time them with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _unet(model: Any, draw: Callable[..., Tensor], side: int) -> dict[str, Any]:
    config = model.config
    inputs = {"sample": draw(config.in_channels, side, side), "timestep": draw().abs() * 300}
    if config.num_class_embeds:
        inputs["class_labels"] = torch.ones_like(inputs["timestep"], dtype=torch.int64)
    if "cross_attention_dim" in config:
        inputs["encoder_hidden_states"] = draw(
            77, config.encoder_hid_dim or config.cross_attention_dim
        )
    if config.get("addition_embed_type") == "text_time":
        width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {"text_embeds": draw(width), "time_ids": draw(6)}
    return inputs


def _sana(model: Any, draw: Callable[..., Tensor], side: int) -> dict[str, Any]:
    text = draw(20, model.config.caption_channels)
    mask = (torch.arange(20, device=text.device) < 13).expand(len(text), -1)
    inputs = {
        "hidden_states": draw(model.config.in_channels, side, side),
        "encoder_hidden_states": text,
        "encoder_attention_mask": mask.to(text.dtype),
        "timestep": draw().abs() * 300,
    }
    return inputs | ({"guidance": draw()} if model.config.get("guidance_embeds") else {})


def _flux(model: Any, draw: Callable[..., Tensor], side: int) -> dict[str, Any]:
    config = model.config
    tokens = draw(side * side, config.in_channels)
    steps = torch.arange(side, device=tokens.device, dtype=torch.float32)
    places = torch.cartesian_prod(steps[:1], steps, steps)
    inputs = {
        "hidden_states": tokens,
        "encoder_hidden_states": draw(11, config.joint_attention_dim),
        "pooled_projections": draw(config.pooled_projection_dim),
        "timestep": draw().abs() * 0.3,
        "guidance": draw() if config.guidance_embeds else None,
        "img_ids": places,
        "txt_ids": places.new_zeros(11, 3),
    }
    if type(model).__name__ == "FluxControlNetModel":
        inputs["controlnet_cond"] = draw(*tokens.shape[1:])
        if config.num_mode:
            inputs["controlnet_mode"] = tokens.new_zeros(len(tokens), 1, dtype=torch.int64)
    return inputs


def _wan(model: Any, draw: Callable[..., Tensor], side: int) -> dict[str, Any]:
    config = model.config
    inputs = {
        "hidden_states": draw(config.in_channels, 3, side, side),
        "encoder_hidden_states": draw(512 if config.image_dim else 11, config.text_dim),
        "timestep": draw().abs() * 300,
    }
    return inputs | (
        {"encoder_hidden_states_image": draw(5, config.image_dim)} if config.image_dim else {}
    )


def _vae(model: Any, draw: Callable[..., Tensor], side: int) -> dict[str, Any]:
    if type(model).__name__ == "AutoencoderKLWan":
        return {"sample": draw(3, 5, side, side)}
    return {"sample": draw(model.config.in_channels, side, side)}


# Each class's inputs, and the usual side of its picture or latent.
FAMILIES = {
    "UNet2DModel": (_unet, 32),
    "UNet2DConditionModel": (_unet, 32),
    "SanaTransformer2DModel": (_sana, 16),
    "FluxTransformer2DModel": (_flux, 16),
    "FluxControlNetModel": (_flux, 16),
    "WanTransformer3DModel": (_wan, 16),
    "AutoencoderKL": (_vae, 128),
    "AutoencoderDC": (_vae, 256),
    "AutoencoderKLWan": (_vae, 64),
}


def example_inputs(
    model: Any, batch: int = 1, side: int | None = None, seed: int = 0
) -> dict[str, Any]:
    """Keywords for the model's forward, in its dtype and on its device."""
    make, usual_side = FAMILIES[type(model).__name__]
    generator = torch.Generator().manual_seed(seed)
    like = next(model.parameters())

    def draw(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator).to(like.device, model.dtype)

    return make(model, draw, side or usual_side) | {"return_dict": False}


def flat_output(outputs: Any) -> Tensor:
    """All the tensors that a model returned, as one."""
    if isinstance(outputs, Tensor):
        return outputs.flatten()
    return torch.cat([flat_output(each) for each in outputs if each is not None])
