"""The bundle for a GPU machine, rehearsed under the simulator."""

import subprocess
import sys

import pytest
from manual import snippets, type_in
from simulator import BUILD, GPUSIM, needs_programs
from support import ROOT

pytestmark = [needs_programs, pytest.mark.full]


def test_every_step_that_needs_no_hardware_passes(tmp_path):
    version = "{}.{}".format(*sys.version_info)
    make, unpack, run = snippets("gpu.md", "sh")[1].splitlines()
    assert make.startswith("make gpu-kit KIT_PYTHON=")
    options = ["--build", BUILD, "--python", version, "--out", tmp_path / "halotile-gpu-kit.tar.gz"]
    subprocess.run([sys.executable, ROOT / "scripts/make_gpu_kit.py", *options], check=True)
    type_in(unpack, tmp_path)
    script, report = tmp_path / run.split()[1], tmp_path / "report.md"
    old_card = [GPUSIM, "--arch=sm_75", sys.executable, script, "--report", report]
    assert subprocess.run(old_card, check=False).returncode == 1
    assert "is too old" in report.read_text()

    command = [GPUSIM, "--arch=sm_90a", sys.executable, script, "--minutes=60", "--report", report]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    text = report.read_text()
    assert text.count("\nOutcome: passed") == 15 and text.count("\nOutcome: skipped") == 12
    assert "x a copy" in text and "PyTorch eager, NHWC" in text
