"""The CPU's micro-kernel keeps its sums in registers. A spill changes no result, only the speed."""

import platform
import re
import subprocess

import pytest
from support import BUILD


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86's instructions")
def test_no_wide_vector_goes_to_the_stack():
    code = subprocess.check_output(["objdump", "-d", BUILD / "lib/libhalotile.so"], text=True)
    tiles = re.findall(r"^\w+ <(\w*multiply_tiles\S*)>:\n((?:.+\n)+)", code, re.MULTILINE)
    assert any("%ymm" in body for _, body in tiles) and any("%zmm" in body for _, body in tiles)
    assert not [name for name, body in tiles if re.search(r"%[yz]mm\d+,\S*\(%rsp\)", body)]
