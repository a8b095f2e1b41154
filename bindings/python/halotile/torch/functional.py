"""The ops, with autograd and autocast. Arguments have PyTorch's order and logical shapes, and may
have any strides. Under autocast, attention and convolution compute in its dtype; a norm always
sums in fp32 and returns the dtype of its input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halotile._abi import GELU, NO_ACTIVATION, SILU, InvalidArgument, Unsupported
from halotile.recipes import images, sublayers, tokens
from halotile.torch._op import CODES, Op

Ints = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]]
TINY = 1e-30  # stands for a zero, which to the library means the default

attention_op, linear_attention_op = Op(tokens.Attention), Op(tokens.LinearAttention)
normed_attention_op = Op(tokens.NormedAttention)
glu_op, layer_norm_op = Op(tokens.Glu), Op(tokens.LayerNorm)
conv2d_op, conv3d_op = Op(images.Conv2d), Op(images.Conv3d)
group_norm_op, resnet_op = Op(images.GroupNorm), Op(images.Resnet)
attention_sublayer_op = Op(sublayers.AttentionSublayer)
geglu_sublayer_op = Op(sublayers.GegluSublayer)


def code_of(dtype: torch.dtype) -> int:
    if dtype not in CODES or dtype == torch.bool:
        raise Unsupported(
            f"the dtype is {dtype}, but must be float32, bfloat16 or float16; convert it"
        )
    return CODES[dtype]


def compute_dtype(x: Tensor, *others: Tensor) -> torch.dtype:
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    for other in others:
        if other.dtype != x.dtype:
            raise InvalidArgument(
                f"the tensors are {x.dtype} and {other.dtype}, but must have one dtype; convert "
                "one, or use autocast"
            )
    return x.dtype


def require_dims(op: str, dims: int, layout: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != dims:
            raise InvalidArgument(
                f"{op}: {name} is {list(tensor.shape)}, but needs {dims} dimensions, {layout}"
            )


def activation_code(op: str, name: str | None, codes: dict[str | None, int]) -> int:
    if name not in codes:
        raise InvalidArgument(f"{op}: act is {name!r}, but must be one of {list(codes)}")
    return codes[name]


def is_channels_last(image: Tensor) -> bool:
    """As PyTorch decides it: the strides grow in that order, and it is not also contiguous."""
    if image.is_contiguous() or image.dim() < 4:
        return False
    least = 1
    for dim in (1, *range(image.dim() - 1, 1, -1), 0):
        if image.stride(dim) < least:
            return False
        least = image.stride(dim) * image.shape[dim]
    return True


def require_constant(op: str, name: str, tensor: Tensor | None) -> None:
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise Unsupported(f"{op}: {name} requires a gradient, but gets none; detach it")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """softmax(scale * q k^T + mask) v, over [batch, heads, length, dim].

    `mask` broadcasts to [batch, heads, queries, keys]. It is added, or is True where to attend. A
    query that sees no key gives zeros.
    """
    require_dims("attention", 4, "[batch, heads, length, dim]", q=q, k=k, v=v)
    require_constant("attention", "mask", mask)
    options = (code_of(compute_dtype(q, k, v)), 0, int(causal))
    out: Tensor = attention_op(
        (q, k, v, mask), options, 0.0 if scale is None else float(scale) or TINY
    )[0]
    return out


def linear_attention(q: Tensor, k: Tensor, v: Tensor, eps: float = 1e-15) -> Tensor:
    """Attention with weights relu(q) . relu(k), over [batch, heads, length, dim] with dims to
    64."""
    require_dims("linear_attention", 4, "[batch, heads, length, dim]", q=q, k=k, v=v)
    out: Tensor = linear_attention_op((q, k, v), (code_of(compute_dtype(q, k, v)), 0), eps or TINY)[
        0
    ]
    return out


def geometry(op: str, dims: int, stride: Ints, padding: Padding) -> tuple[int, ...]:
    """The strides, and then the padding before and after each dimension."""
    strides = (stride,) * dims if isinstance(stride, int) else tuple(stride)
    if len(strides) != dims or min(strides) < 1:
        raise InvalidArgument(f"{op}: stride is {stride}, but must be 1 or {dims} positive numbers")
    pads: list[int] = []
    if not isinstance(padding, str):
        for each in (padding,) * dims if isinstance(padding, int) else padding:
            pads += (each, each) if isinstance(each, int) else each
    if not isinstance(padding, int | str) and len(padding) == 2 * dims and len(pads) == 4 * dims:
        pads = pads[::2]
    if len(pads) != 2 * dims or min(pads) < 0:
        raise InvalidArgument(
            f"{op}: padding is {padding!r}, but must be one number, one for each dimension, or "
            "one for each side, such as (top, bottom, left, right); none may be negative"
        )
    return (*strides, *pads)


def require_fit(op: str, x: Tensor, weight: Tensor, groups: int) -> None:
    if groups < 1 or x.shape[1] != weight.shape[1] * groups:
        raise InvalidArgument(
            f"{op}: x is {list(x.shape)} and has {x.shape[1]} channels, but weight is "
            f"{list(weight.shape)} and takes {weight.shape[1]} for each of {groups} groups"
        )


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    groups: int = 1,
    *,
    upsample: bool = False,
    act: str | None = None,
    channels_last: bool | None = None,
) -> Tensor:
    """Over [N, C, H, W]. `padding` may be per side: (top, bottom, left, right).

    `upsample` doubles x by nearest neighbours first, for a 3x3 kernel with a padding of 1; or
    `act="silu"` is applied to x first. The result is channels-last if x or the weight is, unless
    `channels_last` says otherwise. That layout saves a copy each way.
    """
    require_dims("conv2d", 4, "[N, C, H, W] or [K, C, R, S]", x=x, weight=weight)
    require_fit("conv2d", x, weight, groups)
    if channels_last is None:
        channels_last = is_channels_last(x) or is_channels_last(weight)
    prologue = int(upsample), activation_code("conv2d", act, {None: NO_ACTIVATION, "silu": SILU})
    options = (
        code_of(compute_dtype(x, weight)),
        int(channels_last),
        *geometry("conv2d", 2, stride, padding),
        groups,
        *prologue,
    )
    y: Tensor = conv2d_op((x, weight, bias), options)[0]
    return y


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    channels_last: bool | None = None,
) -> Tensor:
    """Over [N, C, T, H, W]. A causal 3x3x3 has a `padding` of (2, 0, 1, 1, 1, 1). A `residual` of
    the result's shape is added before that is rounded."""
    require_dims("conv3d", 5, "[N, C, T, H, W] or [K, C, D, R, S]", x=x, weight=weight)
    if groups != 1:
        raise Unsupported(f"conv3d: groups is {groups}, but only 1 is implemented; use PyTorch's")
    require_fit("conv3d", x, weight, groups)
    if channels_last is None:
        channels_last = is_channels_last(x) or is_channels_last(weight)
    options = (
        code_of(compute_dtype(x, weight)),
        int(channels_last),
        *geometry("conv3d", 3, stride, padding),
    )
    y: Tensor = conv3d_op((x, weight, bias, residual), options)[0]
    return y


def require_groups(x: Tensor, groups: int) -> None:
    if x.dim() < 2 or groups < 1 or x.shape[1] % groups:
        raise InvalidArgument(
            f"group_norm: x is {list(x.shape)} ([N, C, ...]), but groups = {groups} must divide "
            "its channels"
        )


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    act: str | None = None,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """Over [N, C, ...]. `act="silu"` is fused. The result keeps x's memory format, unless
    `channels_last` says otherwise."""
    require_groups(x, groups)
    activation = activation_code("group_norm", act, {None: NO_ACTIVATION, "silu": SILU})
    image = (
        x
        if x.dim() == 4
        else x.flatten(2, -2)
        if x.dim() > 4
        else x[(...,) + (None,) * (4 - x.dim())]
    )
    if channels_last is None:
        channels_last = is_channels_last(x)
    options = (code_of(x.dtype), int(channels_last), groups, activation)
    y: Tensor = group_norm_op((image, weight, bias), options, eps or TINY)[0]
    return y if x.dim() == 4 else y.view(x.shape)


def fused_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    rms: bool = False,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    heads: int = 1,
    dtype: torch.dtype | None = None,
    sum_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """LayerNorm or RMSNorm over the last dimension, with what a transformer does around it.

        total = x + gate * branch
        y = rope(norm(total) * (1 + scale) + shift)

    Returns y and the total. `gate`, `scale` and `shift` are [B, C] or [B, 1, C], for an x of
    [B, L, C]. `heads` normalises each of that many parts of a row alone. `rope` is the cosines and
    the sines, [L, head dim] each, for pairs of neighbouring channels.
    """
    if x.dim() == 0 or heads < 1 or x.shape[-1] % heads:
        raise InvalidArgument(
            f"norm: x is {list(x.shape)}, but needs a last dimension that heads = {heads} divides"
        )
    cos, sin = rope or (None, None)
    require_constant("norm", "rope", cos)
    require_constant("norm", "rope", sin)
    if sum_dtype is None:
        sum_dtype = x.dtype if branch is None else torch.promote_types(x.dtype, branch.dtype)
        sum_dtype = sum_dtype if gate is None else torch.promote_types(sum_dtype, gate.dtype)
    if branch is not None and branch.shape != x.shape:
        raise InvalidArgument(
            f"norm: branch is {list(branch.shape)}, but must have the shape of x, {list(x.shape)}"
        )
    options = (int(rms), code_of(dtype or sum_dtype), code_of(sum_dtype), heads)
    y, total = layer_norm_op(
        (x, branch, gate, weight, bias, scale, shift, cos, sin), options, eps or TINY
    )
    return y, x if branch is None else total


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Over the last dimension."""
    return fused_norm(x, weight, bias, eps)[0]


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Over the last dimension."""
    return fused_norm(x, weight, None, eps, rms=True)[0]


def glu(x: Tensor, act: str) -> Tensor:
    """The first half of the last dimension, times "gelu" (GEGLU) or "silu" (SwiGLU) of the
    second."""
    if not 1 <= x.dim() <= 6 or x.shape[-1] % 2:
        raise InvalidArgument(
            f"glu: x is {list(x.shape)}, but needs 1 to 6 dimensions, the last of an even size"
        )
    code_of(x.dtype)
    y: Tensor = glu_op((x,), (activation_code("glu", act, {"silu": SILU, "gelu": GELU}),))[0]
    return y
