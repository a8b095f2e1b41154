"""Reads a diffusers VAE. The engine takes its config and weights and never calls its layers, so the
usual changes to those are refused."""

import inspect
from typing import Any

from torch import Tensor, nn

from halotile._abi import InvalidArgument, Unsupported
from halotile._vae import Model
from halotile.torch._op import CODES
from halotile.torch.patches.rules import conv_objection, why_not_plain

KINDS = ("AutoencoderKL", "AutoencoderDC", "AutoencoderKLWan")
PARTS = {True: ("encoder", "quant_conv"), False: ("post_quant_conv", "decoder")}
GROUP_NORM_EPS = 1e-6
FLOATS = [dtype for dtype in CODES if dtype.is_floating_point]


def _original(layer: object) -> type:
    return getattr(layer, "_halotile_original", type(layer))


def read_model(vae: Any) -> Model:
    kind = _original(vae)
    if kind.__name__ not in KINDS or not kind.__module__.startswith("diffusers."):
        raise Unsupported(
            f"vae is a {kind.__name__}, but must be one of diffusers' {', '.join(KINDS)}; of a "
            "pipeline, pass its .vae"
        )
    # diffusers also keeps the keys of a config.json that it has ignored.
    used = inspect.signature(kind).parameters
    config = {key: value for key, value in vae.config.items() if key in used}
    return Model(config | {"_class_name": kind.__name__})


def _objection(layer: nn.Module, may_rectify: bool) -> str | None:
    kind = _original(layer)
    if not kind.__module__.startswith(("torch.nn.", "diffusers.")):
        return f"it is a {kind.__module__}.{kind.__name__}; merge and unload any adapter"
    processor = getattr(layer, "processor", None)
    if processor is not None and not type(processor).__module__.startswith(
        ("diffusers.", "halotile.")
    ):
        return f"its processor is a {type(processor).__name__}"
    is_activation = kind.__module__.endswith((".activation", ".activations"))
    if is_activation and kind is not nn.SiLU and not (kind is nn.ReLU and may_rectify):
        return f"it is a {kind.__name__}, unlike its config"
    if isinstance(layer, nn.GroupNorm) and layer.eps != GROUP_NORM_EPS:
        return f"its eps is {layer.eps}, and not {GROUP_NORM_EPS}"
    is_conv = isinstance(layer, nn.Conv2d | nn.Conv3d)
    return why_not_plain(layer) or (conv_objection(layer) if is_conv else None)


def weights_of(vae: Any, names: dict[str, int], encodes: bool) -> list[Tensor]:
    """In the order of `names`. They are looked up for each call, as `to` may replace them."""
    found: dict[str, Tensor] = {}
    for part in PARTS[encodes]:
        if (module := getattr(vae, part, None)) is None:
            continue
        module = getattr(module, "_orig_mod", module)  # under torch.compile
        for name, layer in module.named_modules(prefix=part):
            if objection := _objection(layer, _original(vae).__name__ == "AutoencoderDC"):
                raise Unsupported(
                    f"a tiled VAE cannot run {name}: {objection}; undo that, or call ht.untile"
                )
        found.update(module.named_parameters(prefix=part, remove_duplicate=False))
    # fuse_qkv_projections adds copies, and leaves the originals.
    if odd := {name for name in found if name in names or ".to_qkv." not in name} ^ names.keys():
        name = min(odd)
        raise Unsupported(
            f"the VAE {'has' if name in found else 'lacks'} {name}, unlike its config; undo the "
            "change, or call ht.untile"
        )
    weights = [found[name] for name in names]
    for name, weight in zip(names, weights, strict=True):
        if weight.dtype not in FLOATS:
            raise Unsupported(f"{name} is {weight.dtype}, but must be float32, bfloat16 or float16")
        if weight.device != weights[0].device:
            raise InvalidArgument(
                f"{name} is on {weight.device}, but other weights are on {weights[0].device}; move "
                "the VAE to one device"
            )
    return weights
