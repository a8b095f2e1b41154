"""Convolutions, GroupNorm, and the residual block that is made of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from halotile._abi import FLOAT32, SILU, InvalidArgument
from halotile._program import Builder, Ref, Sizes
from halotile.recipes import Recipe, Refs, Tensors

SAME_3X3 = {"pad_top": 1, "pad_bottom": 1, "pad_left": 1, "pad_right": 1}


def channels_last(rank: int) -> Sizes:
    return (0, *range(2, rank), 1)


def last(image: Ref) -> Ref:
    return image.permute(*channels_last(len(image.shape)))


def last_or_none(image: Ref | None) -> Ref | None:
    return None if image is None else last(image)


class ImageRecipe(Recipe):
    """Its first two options are the dtype to compute in, and whether the result is channels-
    last."""

    def __init__(self, builder: Builder, options: Sizes, number: float) -> None:
        super().__init__(builder, options[2:], number)
        self.dtype, self.is_channels_last = options[:2]

    def result(self, shape: Sizes) -> Ref:
        return self.b.output(
            shape, self.dtype, channels_last(len(shape)) if self.is_channels_last else None
        )

    def gradients(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        """Each is laid out as its tensor is, so that PyTorch need not copy it again."""
        made: dict[str, Ref | None] = dict.fromkeys(self.inputs.split())
        for name in made:
            if name in wanted:
                ref = getattr(t, name)
                order = (
                    channels_last(len(ref.shape))
                    if len(ref.shape) > 2 and ref.strides[1] == 1
                    else None
                )
                made[name] = self.b.output(ref.shape, ref.dtype, order)
        return made

    def image(self, ref: Ref) -> Ref:
        return self.b.rows(last(ref), self.dtype)

    def kernel(self, weight: Ref) -> Ref:
        """The library packs weights of any layout, so only a cast is worth a copy."""
        return last(weight) if weight.dtype == self.dtype else self.image(weight)

    def vector(self, ref: Ref | None) -> Ref | None:
        return (
            ref
            if ref is None or ref.dtype in (self.dtype, FLOAT32)
            else self.b.copied(ref, FLOAT32)
        )

    @contextmanager
    def sums(self, **targets: Ref | None) -> Iterator[dict[str, Ref | None]]:
        """Gradients of parameters, which may be fp32 whatever the dtype."""
        if not targets:
            yield {}
            return
        name, ref = targets.popitem()
        with self.b.writing(ref, FLOAT32, self.dtype) as target, self.sums(**targets) as rest:
            yield rest | {name: target}

    def convolve(self, op: str, weight: Ref, bias: Ref | None, **fields: Any) -> None:
        with self.b.scope():
            self.b.call(
                f"{op}_forward",
                weight=self.kernel(weight),
                bias=self.vector(bias),
                allow_vendor=1,
                **fields,
            )

    def convolve_back(
        self, op: str, weight: Ref, sums: dict[str, Ref | None], **fields: Any
    ) -> None:
        with self.b.scope():
            dw = last_or_none(sums.pop("dweight"))
            if dw is not None and dw.dtype in (FLOAT32, self.dtype):
                fields["dweight"] = dw
            else:
                sums["dweight"] = dw
            with self.sums(**sums) as targets:
                self.b.call(
                    f"{op}_backward",
                    weight=self.kernel(weight),
                    allow_vendor=1,
                    **targets,
                    **fields,
                )

    def normalise(self, op: str, weight: Ref | None, bias: Ref | None, **fields: Any) -> None:
        self.b.call(
            f"group_norm_{op}",
            weight=self.vector(weight),
            bias=self.vector(bias),
            eps=self.number,
            **fields,
        )


class Conv2d(ImageRecipe):
    name, inputs, results = "conv2d", "x weight bias", "y"
    fields = (
        "stride_h stride_w pad_top pad_bottom pad_left pad_right groups upsample input_activation"
    )

    def desc(self) -> dict[str, int]:
        return dict(zip(self.fields.split(), self.options, strict=True))

    def forward(self, t: Tensors) -> Refs:
        desc, dims = self.desc(), len(t.x.shape) - 2
        strides, pads = self.options[:dims], self.options[dims : 3 * dims]
        padded = [
            size * (1 + desc.get("upsample", 0)) + pads[2 * i] + pads[2 * i + 1]
            for i, size in enumerate(t.x.shape[2:])
        ]
        taps = t.weight.shape[2:]
        if any(size < each for size, each in zip(padded, taps, strict=True)):
            raise InvalidArgument(
                f"{self.name}: the kernel is {list(taps)}, but the padded input is only "
                f"{padded}; add padding or use a larger input"
            )
        sides = (
            (size - each) // stride + 1
            for size, each, stride in zip(padded, taps, strides, strict=True)
        )
        y = self.result((t.x.shape[0], t.weight.shape[0], *sides))
        with self.b.writing(last(y), self.dtype) as target:
            self.convolve(
                self.name, t.weight, t.bias, x=self.image(t.x), y=target, **desc, **self.addends(t)
            )
        return (y,)

    def addends(self, t: Tensors) -> dict[str, Ref]:
        return {}

    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        d = self.gradients(t, wanted)
        with self.b.writing(last_or_none(d["x"]), self.dtype) as dx:
            sums = {"dweight": d["weight"], "dbias": d["bias"]}
            self.convolve_back(
                self.name,
                t.weight,
                sums,
                x=self.image(t.x),
                dy=self.image(t.dy),
                dx=dx,
                **self.desc(),
            )
        return d


class Conv3d(Conv2d):
    name, inputs = "conv3d", "x weight bias residual"
    fields = "stride_t stride_h stride_w pad_front pad_back pad_top pad_bottom pad_left pad_right"

    def addends(self, t: Tensors) -> dict[str, Ref]:
        return {} if t.residual is None else {"residual": self.image(t.residual)}

    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        d = super().backward(t, wanted)
        if d["residual"] is not None:
            self.b.call("copy", x=t.dy, y=d["residual"])
        return d


class GroupNorm(ImageRecipe):
    name, inputs, results, extras = "group_norm", "x weight bias", "y", "stats"

    def forward(self, t: Tensors) -> Refs:
        groups, activation = self.options
        y, stats = self.result(t.x.shape), self.b.output((t.x.shape[0], groups, 2), FLOAT32)
        with self.b.writing(last(y), self.dtype) as target:
            self.normalise(
                "forward",
                t.weight,
                t.bias,
                x=self.image(t.x),
                y=target,
                stats=stats,
                groups=groups,
                activation=activation,
            )
        return y, stats

    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        groups, activation = self.options
        d = self.gradients(t, wanted)
        with (
            self.b.writing(last_or_none(d["x"]), self.dtype) as dx,
            self.sums(dweight=d["weight"], dbias=d["bias"]) as sums,
        ):
            self.normalise(
                "backward",
                t.weight,
                t.bias,
                x=self.image(t.x),
                stats=t.stats,
                dy=self.image(t.dy),
                dx=dx,
                groups=groups,
                activation=activation,
                **sums,
            )
        return d


class Resnet(ImageRecipe):
    """y = shortcut(x) + conv2(silu(norm2(inner))), with inner = conv1(silu(norm1(x))) + embedding.

    Backward keeps x and inner alone, and normalises them again.
    """

    name, results, extras = "resnet", "y", "inner stats1 stats2"
    inputs = "x embedding gain1 offset1 weight1 bias1 gain2 offset2 weight2 bias2 weight3 bias3"

    def norm(self, t: Tensors, which: int, op: str, **fields: Any) -> None:
        gain, offset = getattr(t, f"gain{which}"), getattr(t, f"offset{which}")
        self.normalise(op, gain, offset, groups=self.options[which - 1], activation=SILU, **fields)

    def activated(self, t: Tensors, which: int, op: str, x: Ref, stats: Ref) -> Ref:
        y = self.b.scratch(x.shape, self.dtype)
        self.norm(t, which, op, x=x, y=y, stats=stats)
        return y

    def forward(self, t: Tensors) -> Refs:
        batch, _, *sides = t.x.shape
        y = self.result((batch, t.weight2.shape[0], *sides))
        inner = self.b.output((batch, *sides, t.weight1.shape[0]), self.dtype)
        stats1, stats2 = (self.b.output((batch, groups, 2), FLOAT32) for groups in self.options)
        x = residual = self.image(t.x)
        with self.b.scope():
            self.convolve(
                "conv2d",
                t.weight1,
                t.bias1,
                x=self.activated(t, 1, "forward", x, stats1),
                sample_bias=self.vector(t.embedding),
                y=inner,
                **SAME_3X3,
            )
        with self.b.writing(last(y), self.dtype) as target:
            if t.weight3 is not None and target is not None:
                self.convolve("conv2d", t.weight3, t.bias3, x=x, y=target)
                residual = target
            self.convolve(
                "conv2d",
                t.weight2,
                t.bias2,
                x=self.activated(t, 2, "forward", inner, stats2),
                residual=residual,
                y=target,
                **SAME_3X3,
            )
        return y, inner, stats1, stats2

    def through_conv(
        self, t: Tensors, d: dict[str, Ref | None], which: int, x: Ref, dy: Ref, **sums: Ref | None
    ) -> Ref:
        """Returns the gradient of that convolution's input."""
        dx = self.b.scratch(x.shape, self.dtype)
        sums |= {"dweight": d[f"weight{which}"], "dbias": d[f"bias{which}"]}
        with self.b.scope():
            if sums["dweight"] is not None:
                x = self.activated(t, which, "apply", x, getattr(t, f"stats{which}"))
            self.convolve_back(
                "conv2d", getattr(t, f"weight{which}"), sums, x=x, dy=dy, dx=dx, **SAME_3X3
            )
        return dx

    def through_norm(self, t: Tensors, d: dict[str, Ref | None], which: int, **fields: Any) -> None:
        with self.sums(dweight=d[f"gain{which}"], dbias=d[f"offset{which}"]) as sums:
            self.norm(t, which, "backward", stats=getattr(t, f"stats{which}"), **sums, **fields)

    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        d = self.gradients(t, wanted)
        x, dy = self.image(t.x), self.image(t.dy)
        dinner = self.through_conv(t, d, 2, t.inner, dy)
        self.through_norm(t, d, 2, x=t.inner, dy=dinner, dx=dinner)
        dnormed = self.through_conv(t, d, 1, x, dinner, dsample_bias=d["embedding"])
        with self.b.writing(last_or_none(d["x"]), self.dtype) as dx:
            if t.weight3 is not None:
                self.convolve_back(
                    "conv2d",
                    t.weight3,
                    {"dweight": d["weight3"], "dbias": d["bias3"]},
                    x=x,
                    dy=dy,
                    dx=dx,
                )
            so_far = dy if t.weight3 is None else dx
            self.through_norm(t, d, 1, x=x, dy=dnormed, dx_residual=so_far, dx=dx)
        return d
