"""What `patch` swaps in, a file for each family of models."""

from halotile.torch.patches import attention, flux, layers, sana, unet, unet_transformer, wan
from halotile.torch.patches.rules import RULES, Rule, is_ours, why_not_plain

__all__ = [
    "RULES",
    "Rule",
    "attention",
    "flux",
    "is_ours",
    "layers",
    "sana",
    "unet",
    "unet_transformer",
    "wan",
    "why_not_plain",
]
