"""What an H100 was measured to do in bf16: by the designs in tests/gpusim/studies, which our
kernels follow, and by cuBLASLt."""

import math
import operator
from dataclasses import dataclass

Sizes = dict[str, int]

# Fitted to the study of the norms. GEGLU, sums and plain copies have none, and get the same.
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
    steady: float = 1  # the share of that speed that is left under the power limit

    def squared_distance(self, sizes: Sizes) -> float:
        return sum(math.log(sizes[name] / own) ** 2 for name, own in self.sizes.items())

    def pace(self, steady: bool) -> float:
        """Seconds a multiply-add."""
        working = self.seconds - self.launches * LAUNCH_SECONDS
        return working / self.multiply_adds / (self.steady if steady else 1)


def pace(kind: str, sizes: Sizes, steady: bool) -> float:
    """The mean of the timed shapes', each weighted by the inverse square of its distance."""
    weights = [1 / (timing.squared_distance(sizes) + 1e-9) for timing in TIMINGS[kind]]
    paces = [timing.pace(steady) for timing in TIMINGS[kind]]
    return sum(map(operator.mul, weights, paces)) / sum(weights)


def conv(
    pixels: int, channels: int, taps: int, microseconds: float, steady: float, launches: int = 1
) -> Timing:
    sizes = {"pixels": pixels, "channels": channels, "filters": channels}
    return Timing(sizes, pixels * taps * channels**2, microseconds / 1e6, launches, steady)


def attention(shape: tuple[int, ...], burst: float, steady: float, products: int = 2) -> Timing:
    """At these TFLOP/s. Backward has 5 products, and takes 3 launches."""
    sizes = dict(zip(("queries", "keys", "dim"), shape[1:], strict=True))
    work = math.prod(shape) * products
    return Timing(sizes, work, 2 * work / burst / 1e12, 1 if products == 2 else 3, steady / burst)


def linear(rows: int, outputs: int, inputs: int, *teraflops: float) -> list[Timing]:
    """Forward, and the gradients of the input and of the weights. Only one GEMM, of 8192 a side,
    was timed under the power limit."""
    passes = [(rows, outputs, inputs), (rows, inputs, outputs), (outputs, inputs, rows)]
    work = rows * outputs * inputs
    return [
        Timing({"rows": m, "columns": n, "depth": k}, work, 2 * work / rate / 1e12, 1, 685 / 817)
        for (m, n, k), rate in zip(passes, teraflops, strict=True)
    ]


# Pixels and channels; the microseconds of forward with its biases and residual, and of dw; and
# plain forward's in a burst over those under the power limit.
THREE_BY_THREE = [
    (65536, 320, 144, 148, 142 / 159),
    (8192, 640, 73, 86, 72 / 80),
    (4096, 1280, 146, 141, 144 / 160),
    (1024, 1280, 44, 43, 44 / 50),
    (65536, 512, 358, 356, 354 / 395),
    (262144, 256, 363, 357, 354 / 412),
    (1048576, 128, 384, 361, 366 / 420),
]
USUALLY_STEADY = 0.88

TIMINGS = {
    "conv_sm90": [conv(p, c, 9, time, steady) for p, c, time, _, steady in THREE_BY_THREE],
    # The study has nine taps and writes bf16. Fewer taps and fp32 get its rates too.
    "conv_weight_gradient_sm90": [
        conv(p, c, 9, time, steady, 2) for p, c, _, time, steady in THREE_BY_THREE
    ],
    "conv_strided_sm90": [
        conv(p, c, 9, time, USUALLY_STEADY)
        for p, c, time in [(16384, 320, 44), (65536, 256, 106), (262144, 128, 130)]
    ],
    # One of the four parts of a folded upsampling.
    "conv_phase_sm90": [
        conv(p, c, 4, time / 4, USUALLY_STEADY)
        for p, c, time in [(16384, 640, 251), (16384, 512, 164), (262144, 256, 654)]
    ],
    # 1x1, few channels and their weight gradients have no study. This is 271 TFLOP/s, the slowest
    # long shape of any kernel on the same instructions, on an H200.
    "conv_sm80": [Timing({}, 271e12 / 2, 1)],
    "attention_sm90": [
        attention((40, 4096, 4096, 64), 624, 557),
        attention((160, 1024, 1024, 64), 549, 503),
        attention((24, 4608, 4608, 128), 751, 676),
        attention((160, 1024, 77, 64), 153, 154),
        attention((1, 16384, 16384, 512), 506, 448),
    ],
    "attention_backward_sm90": [
        attention((40, 4096, 4096, 64), 535, 490, 5),
        attention((160, 1024, 1024, 64), 375, 370, 5),
        attention((24, 4608, 4608, 128), 614, 568, 5),
        attention((160, 1024, 77, 64), 75, 75, 5),
    ],
    # On an H200, and only in bursts.
    "attention_backward_sm80": [
        attention((160, 1024, 77, 64), 108, 108, 5),
        attention((10, 4096, 77, 64), 81, 81, 5),
    ],
    "cublaslt": [
        *linear(65536, 320, 320, 281, 385, 249),
        *linear(65536, 2560, 320, 553, 672, 667),
        *linear(4096, 1280, 1280, 668, 669, 624),
        *linear(4608, 12288, 3072, 781, 813, 724),
    ],
}
