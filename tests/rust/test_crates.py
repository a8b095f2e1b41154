"""The Rust crates: against the header, their own suites, diffusers and an installed library."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from manual import snippets
from PIL import Image
from simulator import GPUSIM, needs_programs
from support import BUILD, ROOT

CRATES = ROOT / "bindings/rust"
SYS = CRATES / "halotile-sys/src/lib.rs"
IN_THE_BUILD = {"HALOTILE_LIBRARY_DIR": BUILD / "lib", "LD_LIBRARY_PATH": BUILD / "lib"}
IN_THE_BUILD["CARGO_TARGET_DIR"] = BUILD / "rust"

# "slow" also keeps them from the sanitizer builds, whose library a plain client cannot load.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("cargo"), reason="cargo is not installed"),
]


def run(*command, cwd=CRATES, succeeds=True, **env):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=600, cwd=cwd, env=os.environ | env
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stderr


def cargo(verb, *arguments):
    return run("cargo", verb, "--offline", "--quiet", *arguments, **IN_THE_BUILD)


def test_the_sys_crate_is_what_the_header_gives():
    # Versions of rustfmt break lines, and so place commas, in their own ways.
    def words(text):
        return re.findall(r"[^\s,]", text)

    made = run(sys.executable, ROOT / "scripts/make_rust_sys.py")
    assert words(made) == words(SYS.read_text()), "make format writes it again"
    headers = "".join(each.read_text() for each in (ROOT / "include/halotile").glob("*.h"))
    assert set(re.findall(r"pub fn (\w+)", made)) == set(
        re.findall(r"HT_API .*?(\w+)\(", headers)
    ) - {"__attribute__"}


def test_the_two_compilers_agree_on_every_layout_and_constant(tmp_path):
    text = SYS.read_text()
    c = [f"(size_t){name}" for name in re.findall(r"pub const (\w+)", text)]
    rust = [f"{name} as usize" for name in re.findall(r"pub const (\w+)", text)]
    for name, body in re.findall(r"pub struct (\w+) \{\n(.*?)\n\}", text, re.DOTALL):
        for field in re.findall(r"pub (\S+):", body):
            in_c = field.removeprefix("r#")
            c += [f"sizeof({name})", f"offsetof({name}, {in_c})", f"sizeof((({name}*)0)->{in_c})"]
            rust += [
                f"size_of::<{name}>()",
                f"{{ let s = {name}::default(); address(&s.{field}) - address(&s) }}",
                f"size_of_val(&{name}::default().{field})",
            ]
    assert len(c) > 1000
    (tmp_path / "c.c").write_text(
        "#include <halotile/halotile.h>\n#include <stdio.h>\nint main(void) {"
        + "".join(f'printf("%zu\\n", {each});' for each in c)
        + "}"
    )
    (tmp_path / "rust.rs").write_text(
        text
        + "use std::mem::*; fn address<T>(of: &T) -> usize { of as *const T as usize }"
        + f'fn main() {{ for each in [{",".join(rust)}] {{ println!("{{each}}") }} }}'
    )
    run("cc", f"-I{ROOT / 'include'}", "c.c", "-o", "c", cwd=tmp_path)
    run("rustc", "--edition=2021", "rust.rs", cwd=tmp_path)
    in_c, in_rust = (run(tmp_path / name).split() for name in ("c", "rust"))
    assert list(zip(c, in_rust, strict=True)) == list(zip(c, in_c, strict=True))


def test_their_own_suites_pass():
    counts = re.findall(r"(\d+) passed; 0 failed; 0 ignored", cargo("test"))
    assert sum(map(int, counts)) >= 35


@needs_programs
def test_the_kernels_pass_on_a_simulated_gpu():
    built = cargo("test", "--test=kernels", "--no-run", "--message-format=json").splitlines()
    (suite,) = filter(None, (json.loads(line).get("executable") for line in built))
    said = run(GPUSIM, suite, "--test-threads=1", HALOTILE_TEST_DEVICE="cuda", **IN_THE_BUILD)
    assert re.search(r"ok\. [1-9]\d+ passed", said)


def test_the_example_gives_diffusers_picture(tmp_path):
    def made_up(name, shape):
        at = torch.arange(np.prod(shape), dtype=torch.float64)
        return ((sum(name.encode()) + 0.001 * at**2).sin().float() / 3).reshape(shape).double()

    vae = AutoencoderKL(
        block_out_channels=[32, 64],
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
    ).double()
    vae.load_state_dict(
        {name: made_up(name, each.shape) for name, each in vae.state_dict().items()}
    )
    with torch.no_grad():
        wanted = vae.decode(made_up("latent", (1, 4, 32, 48))).sample[0].permute(1, 2, 0)
    wanted = (127.5 * (wanted.numpy() + 1)).clip(0, 255)

    assert "one rank's bits" in cargo("run", "--example=decode", tmp_path / "picture.ppm")
    assert np.abs(np.asarray(Image.open(tmp_path / "picture.ppm")) - wanted).max() < 0.55
    assert len(np.unique(wanted.round())) > 100


def test_the_manuals_program_builds_against_an_installed_library(tmp_path):
    prefix, project = tmp_path / "a prefix", tmp_path / "project"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    library = next(prefix.rglob("libhalotile.so")).parent
    shutil.copytree(
        CRATES, tmp_path / "halotile/bindings/rust", ignore=shutil.ignore_patterns("target")
    )
    (program,), (dependency,) = snippets("rust.md", "rust"), snippets("rust.md", "toml")
    (project / "src").mkdir(parents=True)
    (project / "src/main.rs").write_text(program)
    (project / "Cargo.toml").write_text(
        f'[package]\nname = "mine"\nversion = "0.1.0"\nedition = "2021"\n{dependency}'
    )
    command = [
        "env",
        "-u",
        "HALOTILE_LIBRARY_DIR",
        "-u",
        "CARGO_TARGET_DIR",
        "cargo",
        "run",
        "--offline",
    ]
    assert "make install" in run(*command, cwd=project, succeeds=False, PKG_CONFIG_LIBDIR=project)
    said = run(
        *command, cwd=project, PKG_CONFIG_PATH=library / "pkgconfig", LD_LIBRARY_PATH=library
    )
    assert said == "[4.0, 6.0, 4.0, 6.0, 9.0, 6.0, 4.0, 6.0, 4.0]\n"
