"""Runs of the program on a GPU: a real one if there is one, and otherwise the simulator's."""

import pytest
from simulator import GPUSIM, needs_programs
from support import HAS_GPU, Workspace

ON_A_GPU = [pytest.mark.slow, *([] if HAS_GPU else [needs_programs])]
without_gpu = pytest.mark.skipif(HAS_GPU, reason="it needs a machine with no GPU")

# A whole microbatch twice and a short one, so two graphs.
SHORT = {"steps": 3, "batch": 5, "save_every": 1, "keep_checkpoints": 3, "eval_samples": 2}
SHORT |= {"sample_rows": 1, "sample_steps": 1, "guidance": 1}

# Wide enough for Hopper's kernels.
WIDE_MODEL = {"block_out_channels": [48, 48], "attention_head_dim": 24}


def on_gpu(*options, arch="sm_86"):
    return () if HAS_GPU else (GPUSIM, "--arch", arch, *options)


def workspace(folder, data, *options, **settings):
    work = Workspace(folder, data)
    work.configure(**SHORT | {"device": "cuda"} | settings)
    work.under = on_gpu(*options)
    return work
