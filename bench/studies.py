"""The machine code, by nvcc 13.0, of the designs in tests/gpusim/studies that an H100 timed."""

from dataclasses import dataclass


@dataclass
class Study:
    stack_bytes: int
    per_matrix_instruction: float
    # Of Hopper's, which fix their tiles and stages.
    matrix_instructions: int = 0
    threads: int = 0
    shared_bytes: int = 0


def hopper(instructions: int, matrix_instructions: int, threads: int, shared_bytes: int) -> Study:
    return Study(0, instructions / matrix_instructions, matrix_instructions, threads, shared_bytes)


MOST_OVER_STUDY = {"sm_80": 1.1, "sm_90a": 1.05}
STUDIES = {
    "sm_80": {
        "attention_forward Forward40": Study(0, 5.52),
        "attention_forward Forward64": Study(0, 4.04),
        "attention_forward Forward64FewKeys": Study(16, 4.62),
        "attention_forward Forward128": Study(32, 2.91),
        "attention_backward Backward40": Study(8, 3.39),
        "attention_backward Backward64": Study(0, 3.00),
        "attention_backward Backward64FewKeys": Study(0, 3.46),
        "attention_backward Backward128": Study(0, 2.63),
        "conv_patches 64": Study(0, 1.47),
        "conv_patches 32": Study(0, 1.78),
    },
    "sm_90a": {
        "attention_forward_sm90 Head64 false": hopper(174, 8, 640, 163976),
        "attention_forward_sm90 Head128 false": hopper(229, 13, 512, 221272),
        "attention_wide_forward_sm90 512": hopper(359, 40, 384, 229488),
        "attention_backward_sm90 64 false": hopper(605, 32, 384, 231520),
        "attention_backward_sm90 128 false": hopper(393, 34, 384, 231520),
        "conv_sm90 Tile1x8x32 NineTaps false": hopper(367, 36, 320, 227520),
        "conv_sm90 Tile1x8x32 NineTaps true": hopper(367, 36, 320, 227520),
        # Its seven stages, without the 73,728 bytes through which the study's bf16 result leaves.
        "conv_weight_gradient_sm90 3": hopper(43, 4, 416, 224368 - 73728),
    },
}
