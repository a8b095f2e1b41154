"""The sublayers of a UNet's transformer block, each from its LayerNorm to its residual.

Backward makes the norm's output and the gated unit's again, so neither is kept.
"""

from halotile._abi import BOOL, FLOAT32, GELU
from halotile._program import Ref
from halotile.recipes import Recipe, Refs, Tensors
from halotile.recipes.tokens import Glu

Gradients = dict[str, Ref | None]


class Sublayer(Recipe):
    """x is [batch, length, channels], in the dtype to compute in."""

    def dense(self, ref: Ref, dtype: int) -> Ref:
        is_fit = ref.dtype == dtype and ref.has_rows() and ref.merges(0)
        return ref if is_fit else self.b.copied(ref, dtype)

    def cast(self, ref: Ref, dtype: int) -> Ref:
        return ref if ref.dtype == dtype else self.b.copied(ref, dtype)

    def normed(self, t: Tensors, x: Ref, stats: Ref | None = None) -> Ref:
        y = self.b.scratch(x.shape, x.dtype)
        self.b.call(
            "layer_norm_forward",
            x=x,
            weight=t.gain,
            bias=t.offset,
            y=y,
            stats=stats,
            eps=self.number,
        )
        return y

    def linear(
        self, x: Ref, weight: Ref, bias: Ref | None = None, residual: Ref | None = None
    ) -> Ref:
        y = self.b.output((*x.shape[:2], weight.shape[0]), x.dtype)
        with self.b.scope():
            self.b.call(
                "gemm",
                a=x.merge(0),
                b=self.cast(weight, x.dtype).permute(1, 0),
                bias=bias and self.cast(bias, x.dtype),
                residual=residual and residual.merge(0),
                c=y.merge(0),
                prefer_vendor=1,
            )
        return y

    def through_linear(self, dy: Ref, weight: Ref, so_far: Ref | None = None) -> Ref:
        """The gradient of its input, added to `so_far` in place."""
        dx = so_far or self.b.scratch((*dy.shape[:2], weight.shape[1]), dy.dtype)
        with self.b.scope():
            self.b.call(
                "gemm",
                a=dy.merge(0),
                b=self.cast(weight, dy.dtype),
                residual=so_far and dx.merge(0),
                c=dx.merge(0),
                prefer_vendor=1,
            )
        return dx

    def to_parameters(self, x: Ref, dy: Ref, dweight: Ref | None, dbias: Ref | None = None) -> None:
        if dweight is not None:
            with self.b.scope(), self.b.writing(dweight, FLOAT32, dy.dtype) as target:
                self.b.call(
                    "gemm", a=dy.merge(0).permute(1, 0), b=x.merge(0), c=target, prefer_vendor=1
                )
        if dbias is not None:
            self.b.call("channel_sums", x=dy.split(1, 1), total=dbias)

    def through_norm(self, t: Tensors, d: Gradients, dnormed: Ref, dy: Ref) -> None:
        self.b.call(
            "layer_norm_backward",
            x=t.x,
            weight=t.gain,
            bias=t.offset,
            stats=t.stats,
            dy=dnormed,
            dsum=dy,
            dx=d["x"],
            dweight=d["gain"],
            dbias=d["offset"],
            eps=self.number,
        )

    def gradients(self, t: Tensors, wanted: set[str]) -> Gradients:
        return {
            name: self.b.output(getattr(t, name).shape, getattr(t, name).dtype)
            if name in wanted
            else None
            for name in self.inputs.split()
        }


class AttentionSublayer(Sublayer):
    """y = x + linear(attention(norm(x), over the context or itself)). Its option counts heads."""

    name, results, extras = "attention_sublayer", "y", "stats q k v out lse"
    inputs = "x context mask gain offset wq wk wv wout bias"

    def operands(self, t: Tensors, **tensors: Ref) -> dict[str, Ref | None]:
        takes_mask = t.mask is None or t.mask.dtype in (BOOL, FLOAT32, t.x.dtype)
        return {"mask": t.mask if takes_mask else self.b.copied(t.mask, FLOAT32)} | {
            name: ref.split(2, self.options[0]).permute(0, 2, 1, 3) for name, ref in tensors.items()
        }

    def forward(self, t: Tensors) -> Refs:
        x = self.dense(t.x, t.x.dtype)
        stats = self.b.output((*x.shape[:2], 2), FLOAT32)
        normed = self.normed(t, x, stats)
        source = normed if t.context is None else self.dense(t.context, x.dtype)
        q, k, v = self.linear(normed, t.wq), self.linear(source, t.wk), self.linear(source, t.wv)
        out = self.b.output((*x.shape[:2], v.shape[2]), x.dtype)
        lse = self.b.output((x.shape[0], self.options[0], x.shape[1]), FLOAT32)
        self.b.call("attention_forward", **self.operands(t, q=q, k=k, v=v, out=out), lse=lse)
        return self.linear(out, t.wout, t.bias, x), stats, q, k, v, out, lse

    def backward(self, t: Tensors, wanted: set[str]) -> Gradients:
        d, dtype = self.gradients(t, wanted), t.x.dtype
        dy, out = self.dense(t.dy, dtype), self.dense(t.out, dtype)
        self.to_parameters(out, dy, d["wout"], d["bias"])
        dq, dk, dv = (self.b.scratch(each.shape, dtype) for each in (t.q, t.k, t.v))
        with self.b.scope():
            dout = self.through_linear(dy, t.wout)
            operands = self.operands(
                t, q=t.q, k=t.k, v=t.v, out=out, dout=dout, dq=dq, dk=dk, dv=dv
            )
            self.b.call("attention_backward", **operands, lse=t.lse)
        if wanted & {"wq", "wk", "wv"}:
            with self.b.scope():
                normed = self.normed(t, t.x)
                source = normed if t.context is None else self.dense(t.context, dtype)
                self.to_parameters(normed, dq, d["wq"])
                self.to_parameters(source, dk, d["wk"])
                self.to_parameters(source, dv, d["wv"])
        dnormed = self.through_linear(dq, t.wq)
        if t.context is None:
            self.through_linear(dv, t.wv, self.through_linear(dk, t.wk, dnormed))
        elif "context" in wanted:
            self.b.call(
                "copy",
                x=self.through_linear(dv, t.wv, self.through_linear(dk, t.wk)),
                y=d["context"],
            )
        self.through_norm(t, d, dnormed, dy)
        return d


class GegluSublayer(Sublayer):
    """y = x + linear(geglu(linear(norm(x))))."""

    name, results, extras = "geglu_sublayer", "y", "stats wide"
    inputs = "x gain offset weight1 bias1 weight2 bias2"

    def gated(self, wide: Ref) -> Ref:
        x, gate = Glu.halves(wide)
        y = self.b.scratch(x.shape, x.dtype)
        self.b.call("glu_forward", activation=GELU, x=x, gate=gate, y=y)
        return y

    def forward(self, t: Tensors) -> Refs:
        x = self.dense(t.x, t.x.dtype)
        stats = self.b.output((*x.shape[:2], 2), FLOAT32)
        wide = self.linear(self.normed(t, x, stats), t.weight1, t.bias1)
        return self.linear(self.gated(wide), t.weight2, t.bias2, x), stats, wide

    def backward(self, t: Tensors, wanted: set[str]) -> Gradients:
        d, dy = self.gradients(t, wanted), self.dense(t.dy, t.x.dtype)
        with self.b.scope():
            gated = self.gated(t.wide) if "weight2" in wanted else dy
            self.to_parameters(gated, dy, d["weight2"], d["bias2"])
        dwide = self.b.scratch(t.wide.shape, dy.dtype)
        with self.b.scope():
            (x, gate), (dx, dgate) = Glu.halves(t.wide), Glu.halves(dwide)
            self.b.call(
                "glu_backward",
                activation=GELU,
                x=x,
                gate=gate,
                dy=self.through_linear(dy, t.weight2),
                dx=dx,
                dgate=dgate,
            )
            self.to_parameters(
                self.normed(t, t.x) if "weight1" in wanted else dy, dwide, d["weight1"], d["bias1"]
            )
        self.through_norm(t, d, self.through_linear(dwide, t.weight1), dy)
        return d
