"""The ops of a transformer, over tokens."""

from halotile._abi import BOOL, FLOAT32
from halotile._program import Ref, Sizes
from halotile.recipes import Recipe, Refs, Tensors


class HeadsRecipe(Recipe):
    """Its first options are the result's dtype, and a count of heads. If that is not 0, tensors
    are [batch, length, heads * dim], as Linear layers make and take them."""

    def by_head(self, ref: Ref) -> Ref:
        heads = self.options[1]
        return ref.split(2, heads).permute(0, 2, 1, 3) if heads else ref

    def tokens(self, shape: Sizes, dtype: int) -> Ref:
        return self.b.output(shape, dtype, None if self.options[1] else (0, 2, 1, 3))

    def result(self, t: Tensors) -> Ref:
        return self.tokens((*t.q.shape[:-1], t.v.shape[-1]), self.options[0])

    def gradients(self, t: Tensors) -> dict[str, Ref]:
        return {name: self.tokens(getattr(t, name).shape, getattr(t, name).dtype) for name in "qkv"}


class Attention(HeadsRecipe):
    name, inputs, results, extras = "attention", "q k v mask", "out", "lse"

    def operands(self, t: Tensors, *names: str) -> dict[str, Ref | float | None]:
        dtype, _, causal = self.options
        mask = t.mask
        if mask is not None and mask.dtype not in (BOOL, FLOAT32, dtype):
            mask = self.b.copied(mask, FLOAT32)
        tensors = {name: self.b.rows(self.by_head(getattr(t, name)), dtype) for name in names}
        return {**tensors, "mask": mask, "causal": causal, "scale": self.number}

    def forward(self, t: Tensors) -> Refs:
        out = self.result(t)
        lse = self.b.output(self.by_head(out).shape[:3], FLOAT32)
        self.b.call("attention_forward", **self.operands(t, *"qkv"), out=self.by_head(out), lse=lse)
        return out, lse

    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        d, dtype = self.gradients(t), self.options[0]
        operands = self.operands(t, *"qkv", "out", "dout")
        with (
            self.b.writing(self.by_head(d["q"]), dtype) as dq,
            self.b.writing(self.by_head(d["k"]), dtype) as dk,
            self.b.writing(self.by_head(d["v"]), dtype) as dv,
        ):
            self.b.call("attention_backward", **operands, lse=t.lse, dq=dq, dk=dk, dv=dv)
        return {**d}


class NormedAttention(HeadsRecipe):
    """RMSNorm and RoPE of q and k, which backward makes again, and then attention. The third option
    counts the parts of a row that are normalised apart."""

    name, results, extras = "normed_attention", "out", "lse"
    inputs = "q k v q_gain k_gain cos sin"

    def by_part(self, ref: Ref) -> Ref:
        rows = ref.split(2, self.options[2])
        return (rows if rows.merges(1) else self.b.copied(rows, ref.dtype)).merge(1)

    def normalise(self, t: Tensors, name: str) -> tuple[Ref, dict[str, Ref | float | None]]:
        """Returns the result, and what its backward takes."""
        x = self.by_part(self.b.rows(getattr(t, name), getattr(t, name).dtype))
        y = self.b.scratch(getattr(t, name).shape, self.options[0])
        fields = {"x": x, "weight": getattr(t, f"{name}_gain"), "cos": t.cos, "sin": t.sin}
        fields |= {
            "stats": self.b.scratch((*x.shape[:2], 2), FLOAT32),
            "rms": 1,
            "eps": self.number,
        }
        self.b.call("layer_norm_forward", **fields, y=self.by_part(y))
        return y, fields

    def operands(self, **tensors: Ref) -> dict[str, Ref]:
        return {
            name: self.b.rows(self.by_head(ref), self.options[0]) for name, ref in tensors.items()
        }

    def forward(self, t: Tensors) -> Refs:
        out = self.result(t)
        lse = self.b.output(self.by_head(out).shape[:3], FLOAT32)
        q, k = self.normalise(t, "q")[0], self.normalise(t, "k")[0]
        self.b.call("attention_forward", **self.operands(q=q, k=k, v=t.v, out=out), lse=lse)
        return out, lse

    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        d: dict[str, Ref | None] = {**(made := self.gradients(t))}
        (q, of_q), (k, of_k) = self.normalise(t, "q"), self.normalise(t, "k")
        dq, dk = (self.b.scratch(each.shape, each.dtype) for each in (q, k))
        operands = self.operands(q=q, k=k, v=t.v, out=t.out, dout=t.dout, dq=dq, dk=dk)
        with self.b.writing(self.by_head(made["v"]), self.options[0]) as dv:
            self.b.call("attention_backward", **operands, lse=t.lse, dv=dv)
        for name, fields, dy in (("q", of_q, dq), ("k", of_k, dk)):
            gain = getattr(t, f"{name}_gain")
            dgain = self.b.output(gain.shape, gain.dtype) if f"{name}_gain" in wanted else None
            self.b.call(
                "layer_norm_backward",
                **fields,
                dy=self.by_part(dy),
                dx=self.by_part(made[name]),
                dweight=dgain,
            )
            d[f"{name}_gain"] = dgain
        return d


class LinearAttention(HeadsRecipe):
    name, inputs, results, extras = "linear_attention", "q k v", "out", "state"

    def forward(self, t: Tensors) -> Refs:
        q, k, v = map(self.by_head, (t.q, t.k, t.v))
        out, state = (
            self.result(t),
            self.b.output((*q.shape[:2], q.shape[3], v.shape[3] + 1), FLOAT32),
        )
        self.b.call(
            "linear_attention_forward",
            q=q,
            k=k,
            v=v,
            out=self.by_head(out),
            state=state,
            eps=self.number,
        )
        return out, state

    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        d = self.gradients(t)
        tensors = {name: getattr(t, name) for name in (*"qkv", "dout")}
        tensors |= {f"d{name}": ref for name, ref in d.items()}
        by_head = {name: self.by_head(ref) for name, ref in tensors.items()}
        self.b.call("linear_attention_backward", **by_head, state=t.state, eps=self.number)
        return {**d}


class Glu(Recipe):
    """The first half of the last dimension, times the activation of the second."""

    name, inputs, results = "glu", "x", "y"

    @staticmethod
    def halves(ref: Ref) -> tuple[Ref, Ref]:
        dim = len(ref.shape) - 1
        return ref.split(dim, 2).pick(dim, 0), ref.split(dim, 2).pick(dim, 1)

    def forward(self, t: Tensors) -> Refs:
        x, gate = self.halves(t.x)
        y = self.b.output(x.shape, x.dtype)
        self.b.call("glu_forward", activation=self.options[0], x=x, gate=gate, y=y)
        return (y,)

    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        both = self.b.output(t.x.shape, t.x.dtype)
        (x, gate), (dx, dgate) = self.halves(t.x), self.halves(both)
        self.b.call(
            "glu_backward", activation=self.options[0], x=x, gate=gate, dy=t.dy, dx=dx, dgate=dgate
        )
        return {"x": both}


class LayerNorm(Recipe):
    """Options: whether it is RMSNorm, y's dtype, the sum's, and the parts of the last dimension
    that are normalised apart."""

    name, results, extras = "layer_norm", "y sum", "stats"
    inputs = "x branch gate weight bias scale shift cos sin"

    def as_rows(self, ref: Ref | None) -> Ref | None:
        """As [B,L,C], by way of a copy if need be."""
        if ref is None:
            return None
        while len(ref.shape) < 3:
            ref = ref.split(0, 1)
        if (parts := self.options[3]) > 1:
            ref = ref.split(len(ref.shape) - 1, parts)
        ref = self.b.rows(ref, ref.dtype)
        while len(ref.shape) > 3:
            ref = (ref if ref.merges(1) else self.b.copied(ref, ref.dtype)).merge(1)
        return ref

    def constants(self, t: Tensors) -> dict[str, Ref | float | None]:
        tensors = {name: getattr(t, name) for name in ("weight", "bias", "cos", "sin")}
        by_sample = {name: self.by_sample(getattr(t, name)) for name in ("gate", "scale")}
        return {**tensors, **by_sample, "rms": self.options[0], "eps": self.number}

    @staticmethod
    def by_sample(ref: Ref | None) -> Ref | None:
        return (
            ref.pick(1, 0) if ref is not None and len(ref.shape) == 3 and ref.shape[1] == 1 else ref
        )

    def forward(self, t: Tensors) -> Refs:
        y = self.b.output(t.x.shape, self.options[1])
        total = None if t.branch is None else self.b.output(t.x.shape, self.options[2])
        x = self.as_rows(t.x)
        assert x is not None
        stats = self.b.output((*x.shape[:2], 2), FLOAT32)
        self.b.call(
            "layer_norm_forward",
            **self.constants(t),
            x=x,
            branch=self.as_rows(t.branch),
            shift=self.by_sample(t.shift),
            sum=self.as_rows(total),
            y=self.as_rows(y),
            stats=stats,
        )
        return y, total, stats

    def backward(self, t: Tensors, wanted: set[str]) -> dict[str, Ref | None]:
        d: dict[str, Ref | None] = {
            name: self.b.output(getattr(t, name).shape, getattr(t, name).dtype)
            for name in self.inputs.split()
            if name in wanted
        }
        rows = {
            "x": t.x if t.sum is None else t.sum,
            "branch": t.branch if "gate" in wanted else None,
            "dy": t.dy,
            "dsum": t.dsum,
            "dx": d.get("x"),
            "dbranch": d.get("branch"),
        }
        fields = {name: self.as_rows(ref) for name, ref in rows.items()}
        fields |= {
            f"d{name}": self.by_sample(d.get(name))
            for name in ("gate", "weight", "bias", "scale", "shift")
        }
        self.b.call("layer_norm_backward", **self.constants(t), **fields, stats=t.stats)
        return d
