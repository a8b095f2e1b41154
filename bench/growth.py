"""Runs each op at ten times the size, to see whether time and memory grow only as the work does."""

import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

import halotile.torch as ht
from bench.cliffs import Case, attention, conv, group_norm, image, layer_norm, rate
from bench.tables import print_header, print_row


def strip(channels: int, rows: int, taps: int = 3, groups: int = 1) -> Case:
    x, w = image(1, channels, rows, 256), image(channels, channels // groups, taps, taps)
    return Case(lambda: ht.conv2d(x, w, None, 1, taps // 2, groups), [x, w], rows)


# The small size already outgrows the caches where memory is the limit.
CASES: dict[str, Callable[[int], Case]] = {
    "conv 3x3, 128 channels, from 64 rows of 256": lambda n: strip(128, 64 * n),
    "conv 3x3, 320@32, from batch 4": lambda n: conv(4 * n, 320, 320, 32),
    "conv 3x3, 256 inputs @32, from 256 outputs": lambda n: conv(1, 256, 256 * n, 32),
    "conv 1x1, 256 channels, from 64 rows of 256": lambda n: strip(256, 64 * n, 1),
    "depthwise 3x3, 512 channels, from 64 rows of 256": lambda n: strip(512, 64 * n, 3, 512),
    "attention, 4 x 1024 x 64, from 1024 keys": lambda n: attention(4, 1024, 1024 * n, 64),
    "attention, 4 x 1024 keys x 64, from 1024 queries": lambda n: attention(4, 1024 * n, 1024, 64),
    "group_norm, 256@128, from batch 2": lambda n: group_norm(2 * n, 256, 128, 32),
    "layer_norm, 2048 channels, from 4096 rows": lambda n: layer_norm(4096 * n, 2048),
}


def bytes_taken(case: Case) -> int:
    """The library allocates nothing, so results and workspace all come from PyTorch."""
    gradient = torch.randn_like(case.forward())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as taken:
        torch.autograd.grad(case.forward(), case.inputs, gradient)
    return sum(event.cpu_memory_usage for event in taken.events() if "aten::empty" in event.name)


def main() -> None:
    print_header("Ten times the work, forward and backward", "Time grows by", "Memory grows by")
    for title, make in CASES.items():
        small, large = make(1), make(10)
        slower = 10 * rate(small, time.perf_counter) / rate(large, time.perf_counter)
        print_row(title, f"{slower:.1f}", f"{bytes_taken(large) / bytes_taken(small):.1f}")


if __name__ == "__main__":
    main()
