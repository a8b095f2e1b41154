"""What an H100 was measured to do in bf16: by the designs in tests/gpusim/studies, which our
kernels follow, and by cuBLASLt."""

import math
from dataclasses import dataclass

Sizes = dict[str, int]

# Together these are within 7% of the norms' study, but for its backward passes on 8 x 8 pixels.
LAUNCH_SECONDS = 2e-6
BYTES_A_SECOND = 2.9e12
# PyTorch's fused AdamW. A scattered kernel has no study; it moves an eighth of a vector at once.
SLOWER_BYTES = {"optimizer": 2.63e12, "scattered": BYTES_A_SECOND / 8}


@dataclass
class Timing:
    sizes: Sizes
    multiply_adds: float
    seconds: float
    launches: int = 1

    def distance(self, sizes: Sizes) -> float:
        return sum(math.log(sizes[name] / own) ** 2 for name, own in self.sizes.items())

    def rate(self) -> float:
        return self.multiply_adds / (self.seconds - self.launches * LAUNCH_SECONDS)


@dataclass
class Kind:
    timings: list[Timing]
    steady: float  # the share of that speed that is left under the power limit

    def rate(self, sizes: Sizes) -> float:
        return min(self.timings, key=lambda timing: timing.distance(sizes)).rate()


def conv(pixels: int, channels: int, taps: int, microseconds: float, launches: int = 1) -> Timing:
    sizes = {"pixels": pixels, "channels": channels, "filters": channels}
    return Timing(sizes, pixels * taps * channels**2, microseconds / 1e6, launches)


def at_rate(sizes: Sizes, multiply_adds: float, teraflops: float, launches: int = 1) -> Timing:
    return Timing(sizes, multiply_adds, 2 * multiply_adds / teraflops / 1e12, launches)


def attention(
    heads: int, queries: int, keys: int, dim: int, teraflops: float, backward: bool = False
) -> Timing:
    sizes = {"queries": queries, "keys": keys, "dim": dim}
    products = heads * queries * keys * dim * (5 if backward else 2)
    return at_rate(sizes, products, teraflops, 3 if backward else 1)


def linear(rows: int, outputs: int, inputs: int, *teraflops: float) -> list[Timing]:
    """Forward, and the gradients of the input and of the weights."""
    passes = [(rows, outputs, inputs), (rows, inputs, outputs), (outputs, inputs, rows)]
    return [
        at_rate({"rows": m, "columns": n, "depth": k}, m * n * k, rate)
        for (m, n, k), rate in zip(passes, teraflops, strict=True)
    ]


# Pixels, channels, and the microseconds of forward with its biases and residual, and of dw.
THREE_BY_THREE = [
    (65536, 320, 144, 148),
    (8192, 640, 73, 86),
    (4096, 1280, 146, 141),
    (1024, 1280, 44, 43),
    (65536, 512, 358, 356),
    (262144, 256, 363, 357),
    (1048576, 128, 384, 361),
]

KINDS = {
    "conv_sm90": Kind([conv(p, c, 9, time) for p, c, time, _ in THREE_BY_THREE], 0.89),
    "conv_weight_gradient_sm90": Kind(
        [conv(p, c, 9, time, 2) for p, c, _, time in THREE_BY_THREE], 0.89
    ),
    "conv_strided_sm90": Kind(
        [conv(16384, 320, 9, 44), conv(65536, 256, 9, 106), conv(262144, 128, 9, 130)], 0.89
    ),
    # One of the four parts of a folded upsampling.
    "conv_phase_sm90": Kind(
        [conv(16384, 640, 4, 251 / 4), conv(16384, 512, 4, 164 / 4), conv(262144, 256, 4, 654 / 4)],
        0.89,
    ),
    # 1x1, few channels and their weight gradients have no study: this is the slowest long shape
    # of any kernel on the same instructions.
    "conv_sm80": Kind([at_rate({}, 1e12, 271)], 1),
    "attention_sm90": Kind(
        [
            attention(40, 4096, 4096, 64, 624),
            attention(160, 1024, 1024, 64, 549),
            attention(24, 4608, 4608, 128, 751),
            attention(160, 1024, 77, 64, 153),
            attention(1, 16384, 16384, 512, 506),
        ],
        0.89,
    ),
    "attention_backward_sm90": Kind(
        [
            attention(40, 4096, 4096, 64, 535, True),
            attention(160, 1024, 1024, 64, 375, True),
            attention(24, 4608, 4608, 128, 614, True),
            attention(160, 1024, 77, 64, 75, True),
        ],
        0.92,
    ),
    # This study ran on an H200.
    "attention_backward_sm80": Kind(
        [attention(160, 1024, 77, 64, 108, True), attention(10, 4096, 77, 64, 81, True)], 1
    ),
    "cublaslt": Kind(
        [
            *linear(65536, 320, 320, 281, 385, 249),
            *linear(65536, 2560, 320, 553, 672, 667),
            *linear(4096, 1280, 1280, 668, 669, 624),
            *linear(4608, 12288, 3072, 781, 813, 724),
        ],
        685 / 817,
    ),
}
