"""NCCL's double does what the real one was recorded to do. On a GPU, the real one is asked."""

import re
import subprocess

import pytest
from simulator import GPUSIM, HERE, PATIENCE, program
from support import HAS_GPU

SITUATIONS = program("examples/nccl")
NAMES = re.findall(r'^    \{"(\w+)",', (HERE / "examples/nccl.cu").read_text(), re.MULTILINE)

pytestmark = pytest.mark.skipif(not SITUATIONS.exists(), reason="it needs CUDA 13 and nccl.h")


@pytest.mark.parametrize("name", NAMES)
def test_as_recorded(name):
    under = [] if HAS_GPU or not GPUSIM.exists() else [GPUSIM]
    subprocess.run([*under, SITUATIONS, name], check=True, timeout=PATIENCE)
