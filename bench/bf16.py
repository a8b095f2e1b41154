"""Convolutions in bf16 on the CPU, forward, beside the same in fp32 and beside PyTorch's."""

import statistics
import time

import torch

import halotile.torch as ht
from bench.cliffs import image
from bench.tables import print_header, print_row, ratio, spread

# Inputs, outputs, side, taps and stride.
ROWS = {
    "1x1, 640 to 320@64": (640, 320, 64, 1, 1),
    "3x3 stride 2, 128@256": (128, 128, 256, 3, 2),
    "3x3, 320@64": (320, 320, 64, 3, 1),
}
ROUNDS = 30


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    print_header("Forward, bf16", "halotile, ms", "Over its fp32", "PyTorch, ms", "Speed-up")
    for title, (inputs, outputs, side, taps, stride) in ROWS.items():
        x, w = image(1, inputs, side, side), image(outputs, inputs, taps, taps)
        halves = (x.bfloat16(), w.bfloat16())
        ways = [(ht.conv2d, *halves), (ht.conv2d, x, w), (torch.conv2d, *halves)]
        times: list[list[float]] = [[] for _ in ways]
        for _ in range(ROUNDS):
            for (convolve, pixels, filters), taken in zip(ways, times, strict=True):
                start = time.perf_counter()
                convolve(pixels, filters, None, stride, taps // 2)
                taken.append(1000 * (time.perf_counter() - start))
        ours, wide, theirs = map(statistics.median, times)
        print_row(title, spread(times[0]), ratio(wide, ours), spread(times[2]), ratio(theirs, ours))


if __name__ == "__main__":
    main()
