"""Makes a recipe a PyTorch op: an autograd.Function over a cached plan when eager, which is the
cheaper way, and a registered op when traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from halotile import _abi
from halotile._program import Builder, Program, Ref
from halotile.recipes import Recipe, Refs, Tensors
from halotile.torch import _adapter

Maybes = Sequence[Tensor | None]
Options = tuple[int, ...]

CODES = {
    torch.float32: _abi.FLOAT32,
    torch.float16: _abi.FLOAT16,
    torch.bfloat16: _abi.BFLOAT16,
    torch.bool: _abi.BOOL,
}
DTYPES = {code: dtype for dtype, code in CODES.items()}
PLAIN = (Tensor, torch.nn.Parameter)
MOST_PLANS = 4096  # an op, so that ever-changing sizes cannot fill the memory

_library = torch.library.Library("halotile", "DEF")


def _signature(tensors: Maybes) -> list[Any]:
    return [
        each is not None and (each.shape, each.stride(), each.dtype, each.device)
        for each in tensors
    ]


def _refs(op: str, names: Sequence[str], tensors: Maybes) -> list[Ref | None]:
    refs: list[Ref | None] = []
    first = next(each for each in tensors if each is not None)
    for slot, (name, tensor) in enumerate(zip(names, tensors, strict=True), start=1):
        if tensor is None:
            refs.append(None)
            continue
        if tensor.dtype not in CODES:
            raise _abi.Unsupported(
                f"{op}: {name} is {tensor.dtype}, but must be float32, bfloat16 or float16; "
                "convert it"
            )
        if tensor.device != first.device:
            raise _abi.InvalidArgument(
                f"{op}: {name} is on {tensor.device}, but the others are on {first.device}; move "
                "it there"
            )
        refs.append(Ref(slot, tuple(tensor.shape), tensor.stride(), CODES[tensor.dtype]))
    return refs


class Plan:
    """A program for tensors of one signature, and the outputs that it makes."""

    def __init__(self, builder: Builder, outputs: Refs, device: torch.device) -> None:
        self.device = device
        self.program = Program(builder, _adapter.current.place(device))
        made = sorted(ref for ref in outputs if ref is not None)
        self.layouts = [(ref.shape, ref.strides, DTYPES[ref.dtype], device) for ref in made]
        self.order = [None if ref is None else made.index(ref) for ref in outputs]
        self.memory_bytes: int | None = None

    def run(self, inputs: Maybes) -> list[Tensor | None]:
        adapter = _adapter.current
        made = [adapter.empty(*layout) for layout in self.layouts]
        self.memory_bytes = adapter.run(
            self.program, [*inputs, *made], self.memory_bytes, self.device
        )
        return [None if index is None else made[index] for index in self.order]


class Call:
    """What eager mode keeps of one way of calling an op."""

    def __init__(self, op: "Op", inputs: Maybes, options: Options, number: float) -> None:
        self.op, self.options, self.number = op, options, number
        self.refs = _refs(op.name, op.inputs, inputs)
        builder, self.outputs = op.build_forward(self.refs, options, number)
        self.forward = Plan(
            builder, self.outputs, next(each.device for each in inputs if each is not None)
        )
        self.saved: dict[tuple[bool, ...], list[int]] = {}
        self.backwards: dict[tuple[Any, ...], Plan] = {}

    def indices_to_save(self, needs: tuple[bool, ...]) -> list[int]:
        if needs not in self.saved:
            self.saved[needs] = self.op.read_by_backward(
                [*self.refs, *self.outputs], needs, self.options, self.number
            )
        return self.saved[needs]

    def backward(
        self, needs: tuple[bool, ...], saved: Maybes, upstream: Maybes
    ) -> list[Tensor | None]:
        # Offloading hooks may give a saved tensor back with other strides.
        key = (needs, *[each is not None and each.stride() for each in (*saved, *upstream)])
        tensors: list[Tensor | None] = [None] * (len(self.refs) + len(self.outputs))
        for index, tensor in zip(self.saved[needs], saved, strict=True):
            tensors[index] = tensor
        tensors += upstream
        if key not in self.backwards:
            known = [*self.refs, *self.outputs, *[None] * len(upstream)]
            given = _refs(self.op.name, self.op.backward_inputs, tensors)
            refs = [new or old for new, old in zip(given, known, strict=True)]
            self.backwards[key] = Plan(
                *self.op.build_backward(refs, needs, self.options, self.number), self.forward.device
            )
        return self.backwards[key].run(tensors)


def unserved_transform() -> str | None:
    """Forward-mode differentiation would otherwise lose our ops' tangents in silence."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func and forward-mode differentiation are not implemented"
    return "torch.jit.trace is not implemented" if torch._C._is_tracing() else None


def _refuse_second_order(op: "Op") -> None:
    if torch.is_grad_enabled():  # or a gradient penalty would silently lose this op's term
        raise _abi.Unsupported(
            f"{op.name} has no second derivative, which create_graph=True needs; use ht.unpatch"
        )


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor | None) -> Any:
        outputs = call.forward.run(inputs)
        everything = (*inputs, *outputs)
        ctx.call = call
        ctx.save_for_backward(
            *[everything[i] for i in call.indices_to_save(ctx.needs_input_grad[1:])]
        )
        return tuple(outputs[: call.op.result_count])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        _refuse_second_order(ctx.call.op)
        return None, *ctx.call.backward(ctx.needs_input_grad[1:], ctx.saved_tensors, upstream)


class Op:
    def __init__(self, recipe: type[Recipe]) -> None:
        self.recipe, self.name = recipe, recipe.name
        self.inputs = recipe.inputs.split()
        self.outputs = [*recipe.results.split(), *recipe.extras.split()]
        self.result_count = len(recipe.results.split())
        self.backward_inputs = [
            *self.inputs,
            *self.outputs,
            *(f"d{name}" for name in recipe.results.split()),
        ]
        self.calls: dict[tuple[Any, ...], Call] = {}
        self.traced_backwards: dict[tuple[Any, ...], Plan] = {}
        self.registered = self._register()

    def __call__(
        self, inputs: tuple[Tensor | None, ...], options: Options, number: float = 0.0
    ) -> Any:
        """Returns the results. The first input is always given."""
        if torch.compiler.is_compiling() or _is_watched(inputs):
            return self.registered(*inputs, list(options), number)[: self.result_count]
        if reason := unserved_transform():
            raise _abi.Unsupported(f"{self.name}: {reason}; use PyTorch's op there")
        call = self._call(inputs, options, number)
        if torch.is_grad_enabled():
            return _Function.apply(call, *inputs)
        return call.forward.run(inputs)[: self.result_count]

    def _call(self, inputs: Maybes, options: Options, number: float) -> Call:
        key = (options, number, *_signature(inputs))
        return self.calls.get(key) or _remember(
            self.calls, key, Call(self, inputs, options, number)
        )

    def build_forward(
        self, refs: Refs, options: Sequence[int], number: float
    ) -> tuple[Builder, Refs]:
        builder = Builder(len(refs))
        return builder, self.recipe(builder, options, number).forward(Tensors(self.inputs, refs))

    def build_backward(
        self, refs: Refs, needs: Sequence[bool], options: Sequence[int], number: float
    ) -> tuple[Builder, Refs]:
        builder = Builder(len(refs))
        placed = [ref and ref._replace(slot=slot) for slot, ref in enumerate(refs, start=1)]
        wanted = {name for name, needed in zip(self.inputs, needs, strict=True) if needed}
        made = self.recipe(builder, options, number).backward(
            Tensors(self.backward_inputs, placed), wanted
        )
        return builder, [made.get(name) for name in self.inputs]

    def read_by_backward(
        self, refs: Refs, needs: Sequence[bool], options: Sequence[int], number: float
    ) -> list[int]:
        """Indices among the inputs and outputs."""
        results = refs[len(self.inputs) :][: self.result_count]
        builder, _ = self.build_backward([*refs, *results], needs, options, number)
        return sorted(slot - 1 for slot in builder.slots_used() if 1 <= slot <= len(refs))

    def _register(self) -> Any:
        """An output that a call lacks is an empty tensor of bytes."""

        def forward(*arguments: Any) -> list[Tensor]:
            *inputs, options, number = arguments
            return _filled(
                self._call(inputs, tuple(options), number).forward.run(inputs), inputs[0]
            )

        def fake_forward(*arguments: Any) -> list[Tensor]:
            *inputs, options, number = arguments
            _, outputs = self.build_forward(_refs(self.name, self.inputs, inputs), options, number)
            return _fakes(outputs, inputs[0])

        def backward(*arguments: Any) -> list[Tensor]:
            *tensors, needs, options, number = arguments
            key = (*needs, *options, number, *_signature(tensors))
            plan = self.traced_backwards.get(key)
            if plan is None:
                built = self.build_backward(
                    _refs(self.name, self.backward_inputs, tensors), needs, options, number
                )
                plan = _remember(self.traced_backwards, key, Plan(*built, tensors[0].device))
            return _filled(plan.run(tensors), tensors[0])

        def fake_backward(*arguments: Any) -> list[Tensor]:
            *tensors, needs, options, number = arguments
            refs = _refs(self.name, self.backward_inputs, tensors)
            return _fakes(self.build_backward(refs, needs, options, number)[1], tensors[0])

        def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
            *given, ctx.options, ctx.number = inputs
            tensors = [*given, *(None if each.dtype == torch.uint8 else each for each in output)]
            ctx.needs = [each is not None and each.requires_grad for each in given]
            refs = _refs(self.name, self.backward_inputs[: len(tensors)], tensors)
            read = self.read_by_backward(refs, ctx.needs, ctx.options, ctx.number)
            ctx.mark_non_differentiable(*output[self.result_count :])
            # Of the others, backward needs only the shapes and dtypes.
            ctx.shapes = [
                None if each is None or i in read else (each.shape, each.dtype)
                for i, each in enumerate(tensors)
            ]
            ctx.save_for_backward(*(each if i in read else None for i, each in enumerate(tensors)))

        def differentiate(ctx: Any, upstream: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
            _refuse_second_order(self)
            tensors = [
                each
                if shape is None
                else upstream[0].new_empty((), dtype=shape[1]).expand(shape[0])
                for each, shape in zip(ctx.saved_tensors, ctx.shapes, strict=True)
            ]
            results = tensors[len(self.inputs) :][: self.result_count]
            given = [
                None if result is None else each
                for result, each in zip(results, upstream, strict=False)
            ]
            made = registered_backward(*tensors, *given, ctx.needs, ctx.options, ctx.number)
            return (
                *(each if needed else None for each, needed in zip(made, ctx.needs, strict=False)),
                None if ctx.options else [],  # an empty list passes for one of tensors
                None,
            )

        registered = _define(self.name, self.inputs, "", forward, fake_forward)
        registered_backward = _define(
            f"{self.name}_backward", self.backward_inputs, "bool[] needs, ", backward, fake_backward
        )
        torch.library.register_autograd(registered, differentiate, setup_context=save, lib=_library)
        return registered


def _is_watched(inputs: Maybes) -> bool:
    """By a dispatch mode or a tensor subclass, which must see the op and may have no data."""
    for each in inputs:
        if each is not None and (type(each) not in PLAIN or each.is_meta):
            return True
    return bool(torch._C._len_torch_dispatch_stack())


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) >= MOST_PLANS:
        cache.clear()
    cache[key] = value
    return value


def _filled(outputs: Maybes, like: Tensor) -> list[Tensor]:
    return [like.new_empty(0, dtype=torch.uint8) if each is None else each for each in outputs]


def _fakes(refs: Refs, like: Tensor) -> list[Tensor]:
    return _filled(
        [
            ref and like.new_empty_strided(ref.shape, ref.strides, dtype=DTYPES[ref.dtype])
            for ref in refs
        ],
        like,
    )


def _define(
    name: str,
    inputs: Sequence[str],
    middle: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
) -> Any:
    tensors = ", ".join(f"Tensor? {each}" for each in inputs)
    schema = f"{name}({tensors}, {middle}int[] options, float number) -> Tensor[]"
    # Outputs are laid out after the inputs, so a compiler must not rearrange those.
    _library.define(schema, tags=(torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"halotile::{name}", fake, lib=_library)
    return getattr(torch.ops.halotile, name).default
