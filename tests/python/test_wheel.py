"""What pip installs, outside the checkout and in an environment of its own."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import BUILD, DEMO, ROOT

pytestmark = pytest.mark.full

PATCHING = """
import torch, halotile.torch as ht
model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.GroupNorm(2, 8))
x = torch.randn(1, 8, 9, 9)
wanted = model(x)
assert len(ht.patch(model).swapped) >= 2 and torch.allclose(model(x), wanted, atol=1e-4)
store = torch.distributed.HashStore()
torch.distributed.init_process_group("halotile", store=store, rank=0, world_size=1)
torch.distributed.barrier()
print(ht.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=3000, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_use(folder, *what):
    """Gives the package's folder. The job needs no PyTorch, which is linked in only afterwards."""
    run(sys.executable, "-m", "venv", folder / "venv")
    programs, apart = folder / "venv/bin", {"cwd": folder, "env": {"PATH": "/usr/bin:/bin"}}
    run(programs / "pip", "install", *what, cwd=folder)
    (package,) = folder.glob("venv/lib/*/site-packages/halotile")
    assert (package / "py.typed").exists()

    keys = ["device=cpu", "steps=2", "eval_samples=0", "sample_rows=1", "sample_steps=1", "out=run"]
    run(programs / "halotile", "train", DEMO, *keys, **apart)
    assert (folder / "run/model/model_index.json").exists()

    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not (package.parent / each.name).exists():
            (package.parent / each.name).symlink_to(each)
    assert run(programs / "python", "-c", PATCHING, **apart).startswith(str(package))
    return package


def test_a_wheel_that_is_built_from_the_sdist(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    assert next(tmp_path.glob("*.tar.gz")).stat().st_size < 5 << 20
    package = install_and_use(tmp_path, next(tmp_path.glob("*.whl")))
    if (BUILD / "lib/libhalotile_cuda.so").exists():
        found = run("ldd", package / "lib/libhalotile_cuda.so", env={"PATH": "/usr/bin:/bin"})
        assert re.search(rf"libcudart\S* => {package}/lib/../../nvidia/", found), found


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_the_last_commit_straight_from_git(tmp_path):
    """Without CUDA, which the other test has waited for."""
    package = install_and_use(
        tmp_path, f"git+file://{ROOT}", "--config-settings=cmake.define.NVCC=OFF"
    )
    assert not (package / "lib/libhalotile_cuda.so").exists()
