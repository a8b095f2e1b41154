"""The rows of a shapes file in PyTorch, on the same numbers that workloads.cpp uses."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.rows import Row

RUNS_IN_A_GRAPH = 10
WORD = 2**32 - 1


def noise(shape: tuple[int, ...], salt: int, device: torch.device | str) -> torch.Tensor:
    bits = torch.arange(math.prod(shape), device=device) + salt * 0x3C6EF372
    bits = bits * 0x9E3779B1 & WORD
    bits = (bits ^ bits >> 15) * 0x2C1B3C6D & WORD
    bits = (bits ^ bits >> 12) * 0x297A2D39 & WORD
    return ((bits >> 8).float() * 2**-23 - 1).view(shape)


@dataclass
class Op:
    shapes: list[tuple[int, ...]]  # of the inputs; images are channels-last
    forward: Callable[..., torch.Tensor]
    has_images: bool
    constants: int = 0  # the last inputs, which get no gradient


def conv(row: Row, device: str) -> Op:
    side, kernel, before, after = row["side"], row["kernel"], row["pad_before"], row["pad_after"]

    def forward(
        x: torch.Tensor,
        w: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if row.get("upsample"):
            x = F.interpolate(x, scale_factor=2)
        if after != before:  # as diffusers does it
            x = F.pad(x, (0, after - before, 0, after - before))
        y = F.conv2d(x, w, bias, row["stride"], before, groups=row["groups"])
        return y if residual is None else y + residual

    x = (row["batch"], side, side, row["inputs"])
    w = (row["outputs"], kernel, kernel, row["inputs"] // row["groups"])
    residuals = [(*x[:3], row["outputs"])] * row.get("residual", 0)
    biases = [(row["outputs"],)] * row.get("bias", 1)
    return Op([x, w, *biases, *residuals], forward, True, len(residuals))


def conv3d(row: Row, device: str) -> Op:
    channels = row["channels"]
    return Op(
        [(1, row["frames"], row["height"], row["side"], channels), (channels, 3, 3, 3, channels)],
        lambda x, w: F.conv3d(F.pad(x, (0, 0, 0, 0, 2, 0)), w, padding=(0, 1, 1)),
        True,
    )


def linear_attention(row: Row, device: str) -> Op:
    def forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        state = k.relu().float().mT @ F.pad(v, (0, 1), value=1).float()  # in fp32, as Sana does
        out = q.relu().float() @ state
        return (out[..., :-1] / (out[..., -1:] + 1e-15)).to(q.dtype)

    return Op([(row["batch"], row["heads"], row["queries"], row["dim"])] * 3, forward, False)


def layer_norm(row: Row, device: str) -> Op:
    batch, channels = row["batch"], row["channels"]
    return Op(
        [(batch, row["rows"], channels), (batch, 1, channels), (batch, 1, channels)],
        lambda x, scale, shift: F.layer_norm(x, (channels,)) * (1 + scale) + shift,
        False,
    )


def geglu(row: Row, device: str) -> Op:
    shape = row["batch"], row["rows"], row["channels"]
    return Op([shape, shape], lambda x, gate: x * F.gelu(gate), False)


def attention(row: Row, device: str) -> Op:
    keys, hidden = row["keys"], row["hidden_keys"]
    mask = (
        (torch.arange(keys, device=device) < keys - hidden).view(1, 1, 1, keys) if hidden else None
    )
    shapes: list[tuple[int, ...]] = [
        (row.get("batch", 1), row["heads"], length, row["dim"])
        for length in (row["queries"], keys, keys)
    ]
    return Op(shapes, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask), False)


def plain_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v


def group_norm(row: Row, device: str) -> Op:
    channels = (row["channels"],)
    return Op(
        [(row.get("batch", 1), row["side"], row["side"], *channels), channels, channels],
        lambda x, weight, bias: F.silu(F.group_norm(x, row["groups"], weight, bias)),
        True,
    )


def linear(row: Row, device: str) -> Op:
    return Op([(row["rows"], row["inputs"]), (row["outputs"], row["inputs"])], F.linear, False)


OPS = {
    op.__name__: op
    for op in (conv, conv3d, attention, linear_attention, group_norm, layer_norm, geglu, linear)
}


@dataclass
class Variant:
    channels_last: bool = False
    attention: SDPBackend | None = None
    forward: Callable[..., torch.Tensor] | None = None  # in place of the op's


class Workload:
    def __init__(
        self, op: Op, variant: Variant, with_backward: bool, make: Callable[..., torch.Tensor]
    ) -> None:
        self.op = op
        self.variant = variant
        self.inputs = [
            self.to_torch(make(shape, salt)).requires_grad_(with_backward)
            for salt, shape in enumerate(op.shapes, start=1)
        ]
        self.upstream = None
        if with_backward:
            shape = self.to_ours(op.forward(*self.inputs)).shape
            self.upstream = self.to_torch(make(shape, len(self.inputs) + 1))

    def is_image(self, tensor: torch.Tensor) -> bool:
        return self.op.has_images and tensor.dim() >= 4

    def to_torch(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.is_image(tensor):
            return tensor
        image = tensor.movedim(-1, 1)
        return image if self.variant.channels_last else image.contiguous()

    def to_ours(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(1, -1) if self.is_image(tensor) else tensor

    def run(self) -> list[torch.Tensor]:
        backend = self.variant.attention
        with nullcontext() if backend is None else sdpa_kernel(backend):
            output = (self.variant.forward or self.op.forward)(*self.inputs)
        if self.upstream is None:
            return [output]
        varied = self.inputs[: len(self.inputs) - self.op.constants]
        return [output, *torch.autograd.grad(output, varied, self.upstream)]

    def worst_error(self, fingerprints: list[float]) -> float:
        """Estimates the relative L2 error of the results that gave these dot products."""
        errors = []
        for result, theirs in zip(self.run(), fingerprints, strict=True):
            flat = self.to_ours(result.detach()).reshape(-1).double()
            dot = flat @ noise(flat.shape, 0, flat.device).double()
            errors.append(float(abs(dot - theirs) * math.sqrt(3) / flat.norm()))
        return float(torch.tensor(errors).max())


def as_graph(run: Callable[[], object]) -> Callable[[], None]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # lets cuDNN choose, and autograd settle on this stream
        run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        for _ in range(RUNS_IN_A_GRAPH):
            run()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay


def milliseconds(
    run: Callable[[], object], device: str, repeats: int, least_seconds: float
) -> list[float]:
    """By the method of kernel_bench."""
    run, runs = (as_graph(run), RUNS_IN_A_GRAPH) if device == "cuda" else (run, 1)
    run()
    times = []
    for _ in range(repeats):
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < least_seconds:
            run()
            calls += runs
        times.append(1000 * elapsed / calls)
    return times


def variants(row: Row, op: Op, device: str) -> dict[str, Variant]:
    if op.has_images:
        return {"NCHW": Variant(), "NHWC": Variant(channels_last=True)}
    found = {"dense": Variant()}
    if (
        device == "cuda"
        and row["op"] == "attention"
        and not row["hidden_keys"]
        and row["dim"] <= 128
    ):
        found["FlashAttention-2"] = Variant(attention=SDPBackend.FLASH_ATTENTION)
        found["cuDNN"] = Variant(attention=SDPBackend.CUDNN_ATTENTION)
    if device == "cuda" and row["op"] == "attention" and row["dim"] > 128:
        found["plain products"] = Variant(forward=plain_attention)
    return found


def workloads(
    row: Row, with_backward: bool, device: str, dtype: torch.dtype
) -> dict[str, Workload]:
    torch.backends.cudnn.benchmark = True
    op = OPS[row["op"]](row, device)

    def make(shape: tuple[int, ...], salt: int) -> torch.Tensor:
        return noise(shape, salt, device).to(dtype)

    build = partial(Workload, op, with_backward=with_backward, make=make)
    return {name: build(variant) for name, variant in variants(row, op, device).items()}
