"""What a group's calls must give, on any number of ranks. Each rank draws every rank's data, and
works out the whole with PyTorch alone."""

import os

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import halotile.torch as ht

DEVICE = os.environ.get("HALOTILE_TEST_DEVICE", "cpu")
UNEVEN = {1: [9], 2: [7, 2], 3: [1, 0, 8], 4: [3, 1, 0, 5]}


def draw(*shape):
    return torch.randn(shape).to(DEVICE)


def exactly(found, wanted):
    assert_close(found, wanted, rtol=0, atol=0)


def leaves(*tensors, dtype=None):
    return [each.detach().to(dtype).clone().requires_grad_() for each in tensors]


def each_dtype_and_reduction(group):
    for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8):
        terms = (3 * draw(group.size, 5, 3).abs()).to(dtype)
        wide = terms.float() if dtype.itemsize == 2 else terms
        for op, fold in {"sum": torch.add, "max": torch.maximum, "product": torch.mul}.items():
            wanted = wide[0]
            for term in wide[1:]:
                wanted = fold(wanted, term)
            strided = terms[group.rank].clone().T
            assert group.all_reduce(strided, op) is strided
            exactly(strided.T, wanted.to(dtype))
    mine = torch.tensor(float(group.rank), device=DEVICE)
    pending = group.start_all_reduce(mine, "mean")
    pending.wait()
    assert mine.item() == (group.size - 1) / 2


def many_tensors_in_one_call(group):
    wholes = [draw(length, 2).to(dtype) for length, dtype in [(5, torch.bfloat16), (0, None)]]
    wholes.append(torch.arange(7, device=DEVICE))
    parts = [each.split(group.even_sizes(len(each)))[group.rank] for each in wholes]
    exactly(group.all_gather(parts), wholes)
    exactly(group.reduce_scatter(wholes, "max"), parts)


def gradients_are_the_transposes(group):
    sizes = UNEVEN[group.size]
    first = sum(sizes[: group.rank])
    calls = [
        # Our call, and every rank's result given every rank's input, and the inputs' shapes.
        (
            lambda x: group.all_gather(x, dim=1),
            lambda xs: [torch.cat(xs, 1)] * group.size,
            [(2, each, 3) for each in sizes],
        ),
        (
            lambda x: group.reduce_scatter(x, "mean", -1, sizes),
            lambda xs: (sum(xs) / group.size).split(sizes, -1),
            [(2, 9)] * group.size,
        ),
        (lambda x: group.all_reduce(x * 1), lambda xs: [sum(xs)] * group.size, [(4,)] * group.size),
        (
            lambda x: group.broadcast(x * 1, group.size - 1),
            lambda xs: [xs[-1] + 0 * each for each in xs],
            [(4,)] * group.size,
        ),
        (
            lambda x: group.all_to_all(x, sizes),
            lambda xs: [
                torch.cat(each) for each in zip(*(x.split(sizes) for x in xs), strict=True)
            ],
            [(9, 2)] * group.size,
        ),
        (
            lambda x: group.halo_exchange(x, -2, 4, 1, pad=True),
            lambda xs: [
                F.pad(torch.cat(xs, 1), (0, 0, 4, 1)).narrow(1, sum(sizes[:rank]), each + 5)
                for rank, each in enumerate(sizes)
            ],
            [(2, each, 3) for each in sizes],
        ),
    ]
    for ours, reference, shapes in calls:
        everyones = leaves(*(draw(*shape) for shape in shapes))
        wanted = reference(everyones)
        upstream = [draw(*each.shape) for each in wanted]
        torch.autograd.backward(wanted, upstream)
        (x,) = leaves(everyones[group.rank])
        found = ours(x)
        found.backward(upstream[group.rank])
        assert_close((found, x.grad), (wanted[group.rank], everyones[group.rank].grad))
    whole = draw(9)
    clipped = group.halo_exchange(whole.split(sizes)[group.rank], 0, 2)
    exactly(clipped, whole[max(first - 2, 0) : first + sizes[group.rank] + 2])


def a_sharded_block_is_the_whole_block(group):
    sizes, halves = UNEVEN[group.size], {1: [5], 2: [4, 1], 3: [1, 0, 4], 4: [2, 0, 0, 3]}
    given = [draw(2, 4, 9, 5), draw(4), draw(4), draw(6, 4, 3, 3), draw(6)]
    upstream = draw(2, 6, 5, 3)

    def block(on, x, scale, shift, weight, bias):
        return on.conv2d(on.group_norm(x, 2, scale, shift, act="silu"), weight, bias, 2, 1)

    wide = leaves(*given, dtype=torch.float64)
    F.conv2d(F.silu(F.group_norm(wide[0], 2, *wide[1:3])), *wide[3:], 2, 1).backward(upstream)
    own = leaves(given[0].split(sizes, 2)[group.rank], *given[1:])
    found = block(group, *own)
    exactly(found, block(ht, *given).split(halves[group.size], 2)[group.rank])
    found.backward(upstream.split(halves[group.size], 2)[group.rank])
    wanted = [wide[0].grad.split(sizes, 2)[group.rank], *(each.grad for each in wide[1:])]
    assert_close([each.grad for each in own], wanted, check_dtype=False, rtol=1e-4, atol=1e-4)


def sharded_attention_is_the_whole(group):
    def own(tensor):
        return tensor.split(UNEVEN[group.size], 2)[group.rank]

    for causal in (False, True):
        *given, upstream = (draw(1, 2, 9, 8) for _ in range(4))
        wide, parts = leaves(*given, dtype=torch.float64), leaves(*map(own, given))
        wanted = F.scaled_dot_product_attention(*wide, is_causal=causal)
        wanted.backward(upstream)
        found = group.attention(*parts, causal=causal)
        found.backward(own(upstream))
        assert_close(
            [found, *(each.grad for each in parts)],
            [own(wanted), *(own(each.grad) for each in wide)],
            check_dtype=False,
            rtol=1e-4,
            atol=1e-5,
        )


def a_ring_passes_messages(group):
    if group.size > 1:
        values, arrived = draw(group.size, 70_000), torch.empty(70_000, device=DEVICE)
        after, before = ((group.rank + step) % group.size for step in (1, -1))
        group.send_receive([(values[group.rank], after)], [(arrived, before)])
        exactly(arrived, values[before])


ALL = [
    each_dtype_and_reduction,
    many_tensors_in_one_call,
    gradients_are_the_transposes,
    a_sharded_block_is_the_whole_block,
    sharded_attention_is_the_whole,
    a_ring_passes_messages,
]
