"""Memory for state that follows a parameter."""

import torch
from torch import Tensor

from halotile.torch import _adapter


def fp32_like(parameter: Tensor, offload: bool) -> Tensor:
    """Uninitialised, with its layout; if offloaded, in host memory that its device can reach."""
    if not offload or parameter.numel() == 0:
        return torch.empty_like(parameter, dtype=torch.float32, requires_grad=False)
    block = _adapter.current.host_bytes(4 * parameter.numel(), parameter.device)
    return block.view(torch.float32).as_strided(parameter.shape, parameter.stride())


def wait_for_device(device: torch.device) -> None:
    """Before the host touches offloaded state."""
    _adapter.current.stream(device).sync()
