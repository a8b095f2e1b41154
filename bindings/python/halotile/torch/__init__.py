"""halotile for PyTorch: `import halotile.torch as ht`, then `ht.patch(model)`."""

import halotile_backend
from halotile.torch._patching import Report, patch, unpatch
from halotile.torch.caching.precompute import precompute
from halotile.torch.caching.store import Cache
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
from halotile.torch.sharding.gradients import clip_grad_norm_, microbatches
from halotile.torch.sharding.planner import Plan, plan
from halotile.torch.sharding.shard import full_state_dict, shard
from halotile.torch.sharding.weights import empty_parameters
from halotile.torch.tiling.tile import Schedule, schedule, tile, untile
from halotile.torch.training.adamw import AdamW
from halotile.torch.training.checkpoints import export, load, save
from halotile.torch.training.ema import EMA

halotile_backend.register()

__all__ = [
    "EMA",
    "AdamW",
    "Cache",
    "Group",
    "Plan",
    "Report",
    "Schedule",
    "attention",
    "clip_grad_norm_",
    "conv2d",
    "conv3d",
    "empty_parameters",
    "export",
    "full_state_dict",
    "fused_norm",
    "glu",
    "group_norm",
    "init",
    "layer_norm",
    "linear_attention",
    "load",
    "microbatches",
    "patch",
    "plan",
    "precompute",
    "rms_norm",
    "save",
    "schedule",
    "shard",
    "tile",
    "unpatch",
    "untile",
]
