"""The ops of spatial.h, with autograd. Images are [N, C, H, W], cut along H."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halotile import _abi
from halotile._abi import check, library
from halotile._stream import Stream
from halotile.torch import _adapter
from halotile.torch.functional import is_channels_last
from halotile.torch.ranks.differentiable import Map
from halotile.torch.ranks.flat import ALL_CODES, Flat, int64s, require_ordinary


class Cut:
    """Each rank's length along the dimension that is cut."""

    def __init__(self, flat: Flat, sizes: Sequence[int]) -> None:
        self.flat, self.sizes = flat, sizes

    def run(self, op: str, **fields: Any) -> None:
        tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
        rest = {name: value for name, value in fields.items() if name not in tensors}
        group, counts = self.flat.handle(), int64s(self.sizes)

        def work(addresses: Sequence[int], stream: Stream) -> None:
            described = {
                name: ctypes.pointer(
                    _abi.tensor_at(
                        address, stream.device, ALL_CODES[each.dtype], each.shape, each.stride()
                    )
                )
                for (name, each), address in zip(tensors.items(), addresses, strict=True)
            }
            args = ctypes.byref(_abi.new(_abi.SPATIAL_OPS[op], **described, **rest))
            size = ctypes.c_size_t()
            query = getattr(library, f"ht_{op}_workspace")
            check(query(args, group, counts, stream.handle, ctypes.byref(size)))
            memory = _adapter.current.scratch(size.value, stream)
            workspace = _abi.Workspace(memory.data_ptr(), size)
            check(getattr(library, f"ht_{op}")(args, group, counts, workspace, stream.handle))

        given = list(tensors.values())
        _adapter.current.submit(work, given, require_ordinary(given), False)

    def halo(self, dim: int, before: int, after: int, pad: bool) -> tuple[Map, Map]:
        """The exchange and its transpose."""
        first, own = sum(self.sizes[: self.flat.rank]), self.sizes[self.flat.rank]
        rest = sum(self.sizes) - first - own
        padded = own + (before + after if pad else min(before, first) + min(after, rest))
        widths = {"dim": dim, "before": before, "after": after, "zero_pads": pad}

        def forward(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            wide = _like(tensors[0], {dim: padded})
            self.run("halo_forward", part=tensors[0], padded=wide, **widths)
            return [wide]

        def transpose(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            part = _like(tensors[0], {dim: own})
            self.run("halo_backward", part=part, padded=tensors[0], **widths)
            return [part]

        return forward, transpose

    def conv_rows(self, desc: Any, kernel_height: int) -> list[int]:
        rows = int64s(self.sizes)
        check(
            library.ht_sharded_conv2d_rows(
                desc, kernel_height, self.flat.handle(), int64s(self.sizes), rows
            )
        )
        return list(rows)


def _like(model: Tensor, lengths: dict[int, int]) -> Tensor:
    """In the model's memory format, with other lengths along some dimensions."""
    shape = [lengths.get(dim, length) for dim, length in enumerate(model.shape)]
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if is_channels_last(model) else {}
    layout = formats.get(model.dim(), torch.contiguous_format)
    return torch.empty(shape, dtype=model.dtype, device=model.device, memory_format=layout)


def _last(image: Tensor | None) -> Tensor | None:
    return None if image is None else image.permute(0, 2, 3, 1)


def _gradients(ctx: Any, *tensors: Tensor | None) -> list[Tensor | None]:
    return [
        torch.empty_like(each) if needed else None
        for each, needed in zip(tensors, ctx.needs_input_grad, strict=False)
    ]


class Conv2d(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, desc: Any, cut: Cut) -> Tensor:
        layer = desc.contents
        columns = (x.shape[3] + layer.pad_left + layer.pad_right - w.shape[3]) // layer.stride_w + 1
        rows = cut.conv_rows(desc, w.shape[2])[cut.flat.rank]
        y = _like(x, {1: w.shape[0], 2: rows, 3: max(columns, 0)})
        cut.run(
            "sharded_conv2d_forward", desc=desc, x=_last(x), weight=_last(w), bias=bias, y=_last(y)
        )
        ctx.desc, ctx.cut = desc, cut
        ctx.save_for_backward(x, w, bias)
        return y

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, w, _ = ctx.saved_tensors
        dx, dw, dbias = _gradients(ctx, *ctx.saved_tensors)
        images = {"x": x, "weight": w, "dy": dy, "dx": dx, "dweight": dw}
        fields = {name: _last(each) for name, each in images.items()}
        ctx.cut.run("sharded_conv2d_backward", desc=ctx.desc, dbias=dbias, **fields)
        return dx, dw, dbias, None, None


class GroupNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, desc: Any, cut: Cut
    ) -> Tensor:
        y = _like(x, {})
        stats = x.new_empty(x.shape[0], desc.contents.groups, 2, dtype=torch.float32)
        fields = {"x": _last(x), "weight": weight, "bias": bias, "stats": stats}
        cut.run("sharded_group_norm_forward", desc=desc, y=_last(y), **fields)
        ctx.desc, ctx.cut = desc, cut
        ctx.save_for_backward(x, weight, bias, stats)
        return y

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bias, stats = ctx.saved_tensors
        dx, dweight, dbias = _gradients(ctx, x, weight, bias)
        fields = {"x": _last(x), "weight": weight, "bias": bias, "stats": stats, "dy": _last(dy)}
        fields |= {"dx": _last(dx), "dweight": dweight, "dbias": dbias}
        ctx.cut.run("sharded_group_norm_backward", desc=ctx.desc, **fields)
        return dx, dweight, dbias, None, None


class Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, desc: Any, cut: Cut
    ) -> Tensor:
        out = q.new_empty(*q.shape[:3], v.shape[3])
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        cut.run("sharded_attention_forward", desc=desc, q=q, k=k, v=v, mask=mask, out=out, lse=lse)
        ctx.desc, ctx.cut = desc, cut
        ctx.save_for_backward(q, k, v, mask, out, lse)
        return out

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dout: Tensor) -> Any:
        fields = dict(zip(("q", "k", "v", "mask", "out", "lse"), ctx.saved_tensors, strict=True))
        gradients = {f"d{name}": torch.empty_like(fields[name]) for name in "qkv"}
        ctx.cut.run("sharded_attention_backward", desc=ctx.desc, dout=dout, **fields, **gradients)
        return *gradients.values(), None, None, None
