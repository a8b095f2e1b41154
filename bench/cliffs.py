"""Sweeps sizes around the usual ones, for any that runs at under half its neighbours' rate."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

import halotile.torch as ht
from bench.tables import print_header, print_row

LEAST_SECONDS = 0.05


@dataclass
class Case:
    forward: Callable[[], torch.Tensor]
    inputs: list[torch.Tensor]
    work: float  # multiply-adds, or elements


def image(*shape: int) -> torch.Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()


def conv(batch: int, inputs: int, outputs: int, side: int, taps: int = 3, groups: int = 1) -> Case:
    x, w = image(batch, inputs, side, side), image(outputs, inputs // groups, taps, taps)
    return Case(
        lambda: ht.conv2d(x, w, None, 1, taps // 2, groups), [x, w], batch * side**2 * w.numel()
    )


def attention(heads: int, queries: int, keys: int, dim: int) -> Case:
    q, k, v = (torch.randn(1, heads, n, dim, requires_grad=True) for n in (queries, keys, keys))
    return Case(lambda: ht.attention(q, k, v), [q, k, v], heads * queries * keys * dim)


def group_norm(batch: int, channels: int, side: int, groups: int) -> Case:
    x, weight = image(batch, channels, side, side), torch.randn(channels, requires_grad=True)
    return Case(lambda: ht.group_norm(x, groups, weight, weight, act="silu"), [x], x.numel())


def layer_norm(rows: int, channels: int) -> Case:
    x, weight = torch.randn(rows, channels, requires_grad=True), torch.randn(channels)
    return Case(lambda: ht.layer_norm(x, weight, weight), [x], x.numel())


def around(*sizes: int) -> list[int]:
    return [size + step for size in sizes for step in (-1, 0, 1)]


SWEEPS: dict[str, tuple[Callable[[int], Case], list[int]]] = {
    "conv 3x3 @48, channels": (
        lambda n: conv(1, n, n, 48),
        [12, *around(16), 24, *around(32), 48, *around(64, 128, 256)],
    ),
    "conv 3x3, 128 inputs @48, outputs": (
        lambda n: conv(1, 128, n, 48),
        [*range(1, 7), 8, 12, *around(16)],
    ),
    "conv 3x3, 256 channels, side": (
        lambda n: conv(1, 256, 256, n),
        [3, 4, 5, *around(8, 16, 32), 40, 41],
    ),
    "conv 3x3, 320@8, batch": (lambda n: conv(n, 320, 320, 8), [1, 2, 3, 4, 7, 8, 24, 25]),
    "conv 1x1 @48, channels": (lambda n: conv(1, n, n, 48, 1), around(64, 128, 256, 512)),
    "depthwise 3x3 @48, channels": (lambda n: conv(1, n, n, 48, 3, n), around(32, 128, 512, 1024)),
    "depthwise 3x3, 512 channels, side": (
        lambda n: conv(1, 512, 512, n, 3, 512),
        around(16, 32, 64),
    ),
    "depthwise, 512@32, taps": (lambda n: conv(1, 512, 512, 32, n, 512), [3, 5, 7, 9]),
    "attention 4 x 512, dim": (
        lambda n: attention(4, 512, 512, n),
        [*around(16, 32), 40, *around(64), 72, 80, *around(128), 160],
    ),
    "attention, 8 x 1024 x 64, keys": (
        lambda n: attention(8, 1024, n, 64),
        [16, 32, *around(64), 77, *around(128), 300],
    ),
    "attention, 16 x 64 wide, length": (lambda n: attention(16, n, n, 64), around(64, 128, 256)),
    "attention, 512 x 64, heads": (lambda n: attention(n, 512, 512, 64), [1, 2, 3, 4, 5]),
    "group_norm @64, one group, channels": (
        lambda n: group_norm(1, n, 64, 1),
        around(32, 128, 512),
    ),
    "group_norm, 320 channels, side": (lambda n: group_norm(1, 320, n, 32), around(32, 64)),
    "layer_norm, 2048 rows, channels": (lambda n: layer_norm(2048, n), around(64, 320, 1024)),
}


def rate(case: Case, clock: Callable[[], float]) -> float:
    """Work a second, forward and backward, in the fastest of a few runs. The first three may
    still pay for the page faults of a growing heap."""
    gradient, times = torch.randn_like(case.forward()), list[float]()
    while len(times) < 6 or sum(times) < LEAST_SECONDS:
        start = clock()
        torch.autograd.grad(case.forward(), case.inputs, gradient)
        times.append(clock() - start)
    return case.work / min(times)


def shares(rates: list[float]) -> Iterator[float]:
    """Each rate over the geometric mean of its neighbours'."""
    for index, own in enumerate(rates):
        yield own / statistics.geometric_mean(
            rates[max(index - 1, 0) : index] + rates[index + 1 : index + 2]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", action="store_true", help="print each size's rate too")
    arguments = parser.parse_args()
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    print_header(
        "Sweep, forward and backward", "Sizes", "The worst", "Its share of its neighbours' rate"
    )
    for title, (make, sizes) in SWEEPS.items():
        # Twice through, so that neither a cold start nor a busy spell passes for a cliff.
        passes = ([rate(make(size), clock) for size in sizes] for _ in range(2))
        rates = [max(both) for both in zip(*passes, strict=True)]
        share, worst = min(zip(shares(rates), sizes, strict=True))
        print_row(title, f"{len(sizes)}, from {sizes[0]} to {sizes[-1]}", worst, f"{share:.2f}")
        if arguments.rates:
            print(
                *(f"{size}: {each / 1e9:.3g}" for size, each in zip(sizes, rates, strict=True)),
                sep=", ",
            )


if __name__ == "__main__":
    main()
