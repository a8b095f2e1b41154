"""The ops against PyTorch's formulas in fp64, with cases A, C and N."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from zoo import DEVICE, relative_error

import halotile
import halotile.torch as ht
from halotile.torch import functional

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def laid_out(tensor, chance):
    """The same values with their dimensions in any order in memory, perhaps with gaps, off
    alignment."""
    if tensor is None or chance.random() < 0.25:
        return tensor
    order = chance.sample(range(tensor.dim()), tensor.dim())
    gap = chance.choice([1, 1, 2])
    memory = tensor.new_zeros(1 + gap * tensor.numel())[1::gap].view(
        [tensor.shape[dim] for dim in order]
    )
    return memory.permute([order.index(dim) for dim in range(tensor.dim())]).copy_(tensor)


def results(function, inputs, upstream=None, arrange=lambda tensor: tensor):
    leaves = [each if each is None else arrange(each.detach()).requires_grad_() for each in inputs]
    output = function(*leaves)
    upstream = normal(*output.shape, dtype=output.dtype) if upstream is None else upstream
    given = [each for each in leaves if each is not None]
    return [output.detach(), *torch.autograd.grad(output, given, arrange(upstream))], upstream


def check(ours, formula, *inputs, layouts=3):
    """Any mix of layouts must give the same bits, which must match the formula."""
    found, upstream = results(ours, inputs)
    wide = [each if each is None else each.double() for each in inputs]
    wanted, _ = results(formula, wide, upstream.double())
    rounding = max(torch.finfo(each.dtype).eps for each in found)
    for index, (our, their) in enumerate(zip(found, wanted, strict=True)):
        assert our.shape == their.shape
        assert relative_error(our, their) <= max(rounding, 1e-5), index
    for seed in range(layouts):
        chance = random.Random(seed)
        again, _ = results(
            ours, inputs, upstream, lambda each, chance=chance: laid_out(each, chance)
        )
        assert all(map(torch.equal, found, again)), seed
    return found


def attention_formula(q, k, v, mask=None, scale=None):
    scores = q @ k.transpose(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    blind = scores.isneginf().all(3, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(3) * ~blind @ v


def check_attention(q, k, v, layouts=3, **options):
    return check(
        lambda *qkv: ht.attention(*qkv, **options),
        lambda *qkv: attention_formula(*qkv, **options),
        q,
        k,
        v,
        layouts=layouts,
    )


def qkv(*shape, dtype=torch.float32):
    return [normal(*shape, dtype=dtype) for _ in range(3)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a1_softmax_over_no_keys(dtype):
    visible = torch.zeros(2, 1, 8, 8, dtype=torch.bool, device=DEVICE)
    visible[0, :, :4] = True
    for mask in (visible, visible.to(dtype).log()):
        out, dq, dk, dv = check_attention(*qkv(2, 2, 8, 16, dtype=dtype), mask=mask)
        assert not any(each.any() for each in (out[:, :, 4:], dq[:, :, 4:], dk[1], dv[1]))


@pytest.mark.parametrize("dim", [1, 7, 20, 40, 72, 100, 160, 512])
def test_a2_any_head_dim(dim):
    check_attention(*qkv(1, 2, 33, dim))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(65536, 1, 4, 16), (1, 65536, 4, 16)])
def test_a3_more_than_a_grid_axis_holds(shape):
    check_attention(*qkv(*shape, dtype=torch.float16), layouts=0)


def test_a4_misaligned_slices_of_a_packed_buffer():
    packed = normal(1 + 2 * 43 * 3 * 4 * 64, dtype=torch.float16)[1:].view(2, 43, 3, 4, 64)
    check_attention(
        *packed.transpose(1, 3).unbind(2), mask=normal(2, 1, 43, 43, dtype=torch.float16)
    )


@pytest.mark.full
def test_a5_offsets_past_32_bits():
    inputs = qkv(3, 2, 128, 64, dtype=torch.bfloat16)
    near, upstream = results(ht.attention, inputs)
    memory = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=DEVICE)
    starts = itertools.count(0, 2**15)

    def spread(tensor):
        return memory.as_strided(
            tensor.shape, (2**30 + 64, 128 * 64, 64, 1), next(starts)
        ).data.copy_(tensor)

    assert all(map(torch.equal, near, results(ht.attention, inputs, upstream, spread)[0]))


@pytest.mark.slow
def test_a6_repeated_runs_have_the_same_bits():
    inputs = qkv(2, 8, 1024, 64, dtype=torch.bfloat16)
    first, upstream = results(ht.attention, inputs)
    for _ in range(29):
        assert all(map(torch.equal, first, results(ht.attention, inputs, upstream)[0]))


def test_a7_large_scores():
    v = normal(1, 1, 1, 16, dtype=torch.float16)
    (out, dq, dk, dv), upstream = results(ht.attention, [v * 0 + 5, v * 0 - 5, v])
    assert torch.equal(out, v) and torch.equal(dv, upstream) and (dq.abs() + dk.abs()).max() < 1e-4
    v = normal(1, 1, 65, 64, dtype=torch.float16)
    found, _ = results(ht.attention, [v * 0 + 200, v * 0 + 200, v])
    assert all(each.isfinite().all() for each in found)
    assert relative_error(found[0], v.double().mean(2, keepdim=True).expand(v.shape)) < 2e-3


def test_causal_attention_a_key_mask_and_a_scale_of_zero():
    q, k, v = normal(2, 3, 20, 8), normal(2, 3, 20, 8), normal(2, 3, 20, 12)
    lower = torch.ones(20, 20, dtype=torch.bool, device=DEVICE).tril()
    check(
        lambda *each: ht.attention(*each, causal=True),
        lambda *each: attention_formula(*each, lower),
        q,
        k,
        v,
    )
    check_attention(q, k, v, mask=normal(20) > 0, scale=0.7)
    assert (
        relative_error(ht.attention(q, k, v, scale=0), attention_formula(q, k, v, scale=0)) < 1e-5
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear_attention(dtype):
    def formula(q, k, v):
        weights = q.relu() @ k.relu().transpose(2, 3)
        return weights @ v / (weights.sum(3, keepdim=True) + 1e-15)

    check(ht.linear_attention, formula, *qkv(2, 3, 70, 32, dtype=dtype))


def conv_formula(x, weight, bias=None, stride=1, sides=(), groups=1):
    pairs = [sides[i : i + 2] for i in range(0, len(sides), 2)]
    padded = F.pad(x, [each for pair in reversed(pairs) for each in pair])
    return (F.conv2d if x.dim() == 4 else F.conv3d)(padded, weight, bias, stride, groups=groups)


def check_conv(x, weight, bias=None, stride=1, sides=(0, 0, 0, 0), groups=1, layouts=3):
    ours = ht.conv2d if x.dim() == 4 else ht.conv3d
    return check(
        lambda *each: ours(*each, stride, sides, groups),
        lambda *each: conv_formula(*each, stride, sides, groups),
        x,
        weight,
        bias,
        layouts=layouts,
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(seed):
    chance, dims, dtype = random.Random(seed), 2 + seed % 2, FLOATS[seed % 3]
    groups = chance.choice([1, 1, 3]) if dims == 2 else 1
    inputs, outputs = chance.choice([1, 3, 17]), chance.choice([1, 4, 20])
    x = normal(2, groups * inputs, *(chance.randint(3, 8) for _ in range(dims)), dtype=dtype)
    weight = normal(
        groups * outputs, inputs, *(chance.randint(1, 3) for _ in range(dims)), dtype=dtype
    )
    bias = normal(groups * outputs, dtype=dtype) if chance.random() < 0.5 else None
    check_conv(
        x,
        weight,
        bias,
        [chance.randint(1, 2) for _ in range(dims)],
        [chance.randint(0, 2) for _ in range(2 * dims)],
        groups,
    )


@pytest.mark.full
@pytest.mark.parametrize("shape", [(96, 1, 2, 2), (8, 96, 2, 2), (8, 96, 1, 2, 2)])
def test_c1_indices_past_32_bits(shape):
    x = (
        normal(25, 720, 1, 96, dtype=torch.float16) + normal(1280, 96, dtype=torch.float16)
    ).movedim(3, 1)
    weight = normal(*shape, dtype=torch.float16)

    def convolve(images):
        if len(shape) == 4:
            return ht.conv2d(images, weight, stride=2, groups=96 // shape[1])
        return ht.conv3d(images.transpose(0, 1)[None], weight, stride=(1, 2, 2))[0].transpose(0, 1)

    y = convolve(x)
    for sample in (0, 24):
        assert y[sample].any() and torch.equal(y[sample], convolve(x[sample : sample + 1])[0])


@pytest.mark.parametrize("shape", [(1, 1, 100, 100), (8, 16, 1, 1)])
def test_c2_ambiguous_layouts(shape):
    for of_x, of_weight in itertools.product(
        [torch.contiguous_format, torch.channels_last], repeat=2
    ):
        x, weight = (
            normal(*shape).clone(memory_format=of_x),
            normal(64, shape[1], 3, 3).clone(memory_format=of_weight),
        )
        check_conv(x, weight, sides=(1, 1, 1, 1), layouts=1)


def test_c3_padding_at_the_bottom_and_right():
    x, ones = (
        torch.arange(16.0, device=DEVICE).view(1, 1, 4, 4),
        torch.ones(1, 1, 3, 3, device=DEVICE),
    )
    for padding in ((0, 1, 0, 1), ((0, 1), (0, 1))):
        assert ht.conv2d(x, ones, stride=2, padding=padding).tolist() == [[[[45, 39], [66, 50]]]]


def test_c4_input_smaller_than_the_kernel():
    x = normal(1, 3, 2, 2)
    for outputs in (3, 6):
        check_conv(x, normal(outputs, 1, 1, 3), None, 2, (0, 0, 0, 1), 3)
        check_conv(x, normal(outputs, 1, 3, 1), None, 2, (0, 1, 0, 0), 3)
    with pytest.raises(ValueError, match=r"\[3, 3\].*\[2, 2\]"):
        ht.conv2d(x, normal(3, 1, 3, 3), groups=3)


@pytest.mark.parametrize("channels", [5, 20])
def test_upsampling_or_an_activation_before_a_convolution(channels):
    inputs = normal(2, channels, 5, 6), normal(24, channels, 3, 3), normal(24)
    check(
        lambda *each: ht.conv2d(*each, padding=1, upsample=True),
        lambda x, *rest: F.conv2d(F.interpolate(x, scale_factor=2), *rest, padding=1),
        *inputs,
    )
    check(
        lambda *each: ht.conv2d(*each, act="silu"),
        lambda x, *rest: F.conv2d(F.silu(x), *rest),
        *inputs,
    )


def test_an_image_keeps_its_memory_format():
    for layout in (torch.contiguous_format, torch.channels_last):
        x = normal(2, 8, 5, 5).clone(memory_format=layout)
        for y in (ht.conv2d(x, normal(4, 8, 3, 3)), ht.group_norm(x, 2, None, None)):
            assert y.is_contiguous(memory_format=layout)


def both_layouts(image):
    return image, image.clone(memory_format=torch.channels_last)


def test_n1_a_large_mean():
    rows = 100 + 0.01 * normal(8, 32768)
    pairs = [(ht.layer_norm(rows, None, None), F.layer_norm(rows.double(), [32768]))]
    for x in both_layouts(100 + 0.01 * normal(2, 32, 64, 64)):
        pairs.append((ht.group_norm(x, 4, None, None), F.group_norm(x.double(), 4)))
    for ours, wanted in pairs:
        assert (ours - wanted).abs().max() < 5e-3 and float(ours.std()) == pytest.approx(
            0.953, abs=0.003
        )


def rms_formula(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def test_n2_squares_past_the_range_of_fp16():
    x = torch.tensor([1000, -1000], dtype=torch.float16, device=DEVICE).repeat(4, 2048)
    ones = torch.ones_like(x[0])
    for ours, formula in [
        (ht.rms_norm, rms_formula),
        (
            lambda x, weight: ht.layer_norm(x, weight, None),
            lambda x, weight: F.layer_norm(x, [4096], weight),
        ),
        (
            lambda x, weight: ht.group_norm(x, 2, weight, None),
            lambda x, weight: F.group_norm(x, 2, weight, 0 * weight.detach()),
        ),
    ]:
        assert torch.equal(check(ours, formula, x, ones)[0], x / 1000)


@pytest.mark.parametrize(("channels", "groups"), [(48, 16), (320, 32), (960, 32), (7, 7)])
def test_n3_group_widths(channels, groups):
    for x in both_layouts(normal(2, channels, 7, 9)):
        check(
            lambda x, *rest: ht.group_norm(x, groups, *rest, act="silu"),
            lambda x, *rest: F.silu(F.group_norm(x, groups, *rest)),
            x,
            normal(channels),
            normal(channels),
        )
    with pytest.raises(ValueError, match=r"50.*16"):
        ht.group_norm(normal(2, 50, 7, 9), 16, None, None)


def test_n4_constants():
    levels = 0.1 * torch.arange(1, 33, device=DEVICE)
    for function, x, width in [
        (
            lambda x, *rest: ht.group_norm(x, 32, *rest),
            levels[:, None, None].expand(1, 32, 513, 1025),
            32,
        ),
        (ht.layer_norm, levels[:, None].expand(32, 999), 999),
    ]:
        ones = torch.ones(width, device=DEVICE)
        found, _ = results(function, [x, ones, ones / 2])
        assert (found[0] - 0.5).abs().max() < 1e-3 and all(each.isfinite().all() for each in found)


@pytest.mark.parametrize(
    "shape", [(24,), (5, 24), (2, 24, 24), (2, 24, 3, 24), (2, 24, 2, 3, 24), (0, 24)]
)
def test_norms_of_any_rank(shape):
    inputs = normal(*shape), normal(24), normal(24)
    check(ht.layer_norm, lambda x, *rest: F.layer_norm(x, [24], *rest), *inputs)
    if len(shape) > 1 and shape[0] > 0:
        check(
            lambda x, *rest: ht.group_norm(x, 3, *rest),
            lambda x, *rest: F.group_norm(x, 3, *rest),
            *inputs,
        )


def test_a_norm_with_its_residual_modulation_and_rotation():
    def ours(x, weight, branch, gate, scale, shift):
        y, total = ht.fused_norm(x, weight, branch=branch, gate=gate, scale=scale, shift=shift)
        return y * total

    def formula(x, weight, branch, gate, scale, shift):
        total = x + gate * branch
        return (F.layer_norm(total, [24], weight) * (1 + scale[:, None]) + shift) * total

    x = normal(2, 7, 24)
    check(
        ours,
        formula,
        x,
        normal(24),
        normal(2, 7, 24),
        normal(2, 1, 24),
        normal(2, 24),
        normal(2, 1, 24),
    )

    angles = normal(7, 4)
    rope = angles.cos().repeat_interleave(2, 1), angles.sin().repeat_interleave(2, 1)

    def rotated(x, weight):
        pairs = torch.view_as_complex(
            rms_formula(x.unflatten(2, (3, 8)), weight, 1e-5).unflatten(3, (4, 2))
        )
        return torch.view_as_real(pairs * (1j * angles[:, None].double()).exp()).flatten(2)

    check(
        lambda *each: ht.fused_norm(*each, rms=True, rope=rope, heads=3)[0], rotated, x, normal(8)
    )


@pytest.mark.parametrize(("name", "activation"), [("gelu", F.gelu), ("silu", F.silu)])
def test_glu(name, activation):
    check(
        lambda x: ht.glu(x, name), lambda x: x[..., :21] * activation(x[..., 21:]), normal(2, 5, 42)
    )


def test_autocast_computes_in_its_dtype_and_gives_gradients_in_the_parameters():
    x, weight = normal(2, 16, 6, 6), normal(8, 16, 3, 3)
    with torch.autocast(DEVICE, torch.bfloat16):
        (y, dx, dweight), upstream = results(ht.conv2d, [x, weight])
    rounded, _ = results(ht.conv2d, [x.bfloat16(), weight.bfloat16()], upstream)
    assert (y.dtype, dx.dtype, dweight.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert all(map(torch.equal, rounded, (y, dx.bfloat16(), dweight.bfloat16())))


def test_wrong_calls_are_ordinary_exceptions_that_say_what_is_wrong():
    x, weight, q = normal(2, 4, 5, 5), normal(6, 4, 3, 3), normal(1, 2, 5, 8)
    for kind, pattern, call in [
        (ValueError, "has 4 channels.*takes 3", lambda: ht.conv2d(x, weight[:, :3])),
        (ValueError, r"bias is \[5\].*\[6\]", lambda: ht.conv2d(x, weight, normal(5))),
        (ValueError, "padding is 'same'", lambda: ht.conv2d(x, weight, padding="same")),
        (ValueError, r"padding is \(1, 2, 3\)", lambda: ht.conv2d(x, weight, padding=(1, 2, 3))),
        (ValueError, "stride is 0", lambda: ht.conv2d(x, weight, stride=0)),
        (ValueError, "float32 and torch.float16", lambda: ht.conv2d(x, weight.half())),
        (
            ValueError,
            "weight is on meta",
            lambda: functional.conv2d_op.registered(x, weight.to("meta"), None, [0] * 11, 0.0),
        ),
        (NotImplementedError, "float64", lambda: ht.conv2d(x.double(), weight.double())),
        (ValueError, "needs 4 dimensions", lambda: ht.attention(q[0], q, q)),
        (ValueError, r"mask is \[3\]", lambda: ht.attention(q, q, q, normal(3))),
        (
            NotImplementedError,
            "mask requires a gradient",
            lambda: ht.attention(q, q, q, normal(5).requires_grad_()),
        ),
        (ValueError, "act is 'relu'", lambda: ht.group_norm(x, 2, None, None, act="relu")),
        (ValueError, r"weight is \[3\].*\[8\]", lambda: ht.rms_norm(q, normal(3))),
    ]:
        with pytest.raises(kind, match=pattern) as caught:
            call()
        assert isinstance(caught.value, halotile.Error)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ht.rms_norm(q.requires_grad_(), None).sum(), q, create_graph=True)


def example_calls():
    x, q, tokens = normal(2, 4, 5, 5), normal(1, 2, 5, 8), normal(2, 5, 8)
    norm, conv = [normal(4), normal(4)], [normal(4, 4, 3, 3), normal(4)]
    fp32 = functional.code_of(torch.float32)
    return {
        "attention": ([q, q + 1, q * 2, None], [fp32, 0, 1], 0.0),
        "linear_attention": ([tokens, tokens + 1, tokens * 2], [fp32, 2], 1e-6),
        "attention_sublayer": (
            [
                tokens,
                tokens + 1,
                None,
                normal(8),
                None,
                *(normal(8, 8) / 3 for _ in range(4)),
                normal(8),
            ],
            [2],
            1e-5,
        ),
        "geglu_sublayer": (
            [tokens, None, normal(8), normal(6, 8), None, normal(8, 3), normal(8)],
            [],
            1e-5,
        ),
        "normed_attention": (
            [tokens, tokens * 2, tokens + 1, normal(4), normal(4), None, None],
            [fp32, 2, 2],
            1e-5,
        ),
        "glu": ([tokens], [2], 0.0),
        "layer_norm": (
            [tokens, tokens + 1, normal(2, 8), normal(8), None, normal(2, 8), None, None, None],
            [0, fp32, fp32, 1],
            1e-5,
        ),
        "conv2d": ([x, *conv], [fp32, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0], 0.0),
        "conv3d": (
            [x[:, :, None], normal(4, 4, 2, 3, 3), None, x[:, :, None] * 2],
            [fp32, 0, 1, 1, 1, 1, 0, 1, 1, 1, 1],
            0.0,
        ),
        "group_norm": ([x, *norm], [fp32, 0, 2, 1], 1e-5),
        "resnet": (
            [x, normal(2, 4), *norm, *conv, *norm, *conv, None, None],
            [fp32, 1, 2, 2],
            1e-5,
        ),
    }


OPS = {each.name: each for each in vars(functional).values() if isinstance(each, functional.Op)}


@pytest.mark.parametrize("name", OPS)
def test_opcheck(name):
    tensors, options, number = example_calls()[name]
    op, leaves = (
        OPS[name],
        [each if each is None else each.clone().requires_grad_() for each in tensors],
    )
    torch.library.opcheck(op.registered, (*leaves, options, number))
    outputs = [
        None if each.dtype == torch.uint8 else each
        for each in op.registered(*tensors, options, number)
    ]
    upstream = [
        each if each is None else torch.randn_like(each) for each in outputs[: op.result_count]
    ]
    needs = [each is not None for each in tensors]
    backward = getattr(torch.ops.halotile, f"{name}_backward").default
    torch.library.opcheck(backward, (*tensors, *outputs, *upstream, needs, options, number))


class Normalised(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return ht.rms_norm(torch.arange(8.0) + index)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_forked_loaders_workers_compute_after_their_parent_has(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        wanted = torch.stack([Normalised()[index] for index in range(4)])
        loader = torch.utils.data.DataLoader(
            Normalised(), 2, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        assert torch.equal(torch.cat(list(loader)), wanted)
    finally:
        torch.set_num_threads(before)
