"""The rows of shapes.json in PyTorch, on the same numbers that workloads.cpp uses."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

Row = dict[str, Any]


def noise(shape: tuple[int, ...], salt: int) -> torch.Tensor:
    bits = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(salt * 0x3C6EF372 % 2**32)
    bits *= np.uint32(0x9E3779B1)
    bits = (bits ^ bits >> 15) * np.uint32(0x2C1B3C6D)
    bits = (bits ^ bits >> 12) * np.uint32(0x297A2D39)
    return torch.from_numpy((bits >> 8).astype(np.float32) * np.float32(2**-23) - 1).view(shape)


@dataclass
class Op:
    shapes: list[tuple[int, ...]]  # of the inputs; images are channels-last
    forward: Callable[..., torch.Tensor]
    has_images: bool


def conv(row: Row) -> Op:
    side, kernel, before, after = row["side"], row["kernel"], row["pad_before"], row["pad_after"]

    def forward(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        if after != before:  # as diffusers does it
            x = F.pad(x, (0, after - before, 0, after - before))
        return F.conv2d(x, w, bias, row["stride"], before, groups=row["groups"])

    x = (row["batch"], side, side, row["inputs"])
    w = (row["outputs"], kernel, kernel, row["inputs"] // row["groups"])
    return Op([x, w, (row["outputs"],)], forward, True)


def attention(row: Row) -> Op:
    keys, hidden = row["keys"], row["hidden_keys"]
    mask = (torch.arange(keys) < keys - hidden).view(1, 1, 1, keys) if hidden else None
    shapes: list[tuple[int, ...]] = [
        (1, row["heads"], length, row["dim"]) for length in (row["queries"], keys, keys)
    ]
    return Op(shapes, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask), False)


def group_norm(row: Row) -> Op:
    channels = (row["channels"],)
    return Op(
        [(1, row["side"], row["side"], *channels), channels, channels],
        lambda x, weight, bias: F.silu(F.group_norm(x, row["groups"], weight, bias)),
        True,
    )


def linear(row: Row) -> Op:
    return Op([(row["rows"], row["inputs"]), (row["outputs"], row["inputs"])], F.linear, False)


OPS = {op.__name__: op for op in (conv, attention, group_norm, linear)}


class Workload:
    def __init__(self, op: Op, with_backward: bool, memory_format: torch.memory_format) -> None:
        self.op = op
        self.memory_format = memory_format
        self.inputs = [
            self.to_torch(noise(shape, salt)).requires_grad_(with_backward)
            for salt, shape in enumerate(op.shapes, start=1)
        ]
        self.upstream = None
        if with_backward:
            shape = self.to_ours(op.forward(*self.inputs)).shape
            self.upstream = self.to_torch(noise(shape, len(self.inputs) + 1))

    def is_image(self, tensor: torch.Tensor) -> bool:
        return self.op.has_images and tensor.dim() == 4

    def to_torch(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.is_image(tensor):
            return tensor
        return tensor.permute(0, 3, 1, 2).clone(memory_format=self.memory_format)

    def to_ours(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(0, 2, 3, 1) if self.is_image(tensor) else tensor

    def run(self) -> list[torch.Tensor]:
        output = self.op.forward(*self.inputs)
        if self.upstream is None:
            return [output]
        return [output, *torch.autograd.grad(output, self.inputs, self.upstream)]

    def worst_error(self, fingerprints: list[float]) -> float:
        """Estimates the relative L2 error of the results that gave these dot products."""
        errors = []
        for result, theirs in zip(self.run(), fingerprints, strict=True):
            flat = self.to_ours(result.detach()).reshape(-1).double()
            dot = flat @ noise(flat.shape, 0).double()
            errors.append(float(abs(dot - theirs) * math.sqrt(3) / flat.norm()))
        return float(np.max(errors))

    def milliseconds(self, repeats: int, least_seconds: float) -> list[float]:
        self.run()
        times = []
        for _ in range(repeats):
            start, calls = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < least_seconds:
                self.run()
                calls += 1
            times.append(1000 * elapsed / calls)
        return times


def workloads(row: Row, with_backward: bool) -> dict[str, Workload]:
    """One for each memory format that the op has."""
    op = OPS[row["op"]](row)
    formats = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
    if not op.has_images:
        formats = {"dense": torch.contiguous_format}
    return {name: Workload(op, with_backward, layout) for name, layout in formats.items()}
