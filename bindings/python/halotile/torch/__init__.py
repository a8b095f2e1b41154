"""halotile for PyTorch: `import halotile.torch as ht`, then `ht.patch(model)`."""

import halotile_backend
from halotile.torch._patching import Report, patch, unpatch
from halotile.torch.functional import (
    attention,
    conv2d,
    conv3d,
    fused_norm,
    glu,
    group_norm,
    layer_norm,
    linear_attention,
    rms_norm,
)
from halotile.torch.ranks.group import Group, init

halotile_backend.register()

__all__ = [
    "Group",
    "Report",
    "attention",
    "conv2d",
    "conv3d",
    "fused_norm",
    "glu",
    "group_norm",
    "init",
    "layer_norm",
    "linear_attention",
    "patch",
    "rms_norm",
    "unpatch",
]
