import os
import sys

import pytest
from support import BUILD

os.environ["HALOTILE_LIBRARY"] = str(BUILD / "lib" / "libhalotile.so")
if "HALOTILE_TEST_OLDEST" in os.environ:  # that diffusers cannot import today's versions of these
    sys.modules.update(transformers=None, peft=None)
if BUILD.name in ("asan", "tsan"):  # Python cannot load such a library
    collect_ignore_glob = ["*"]


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
