"""An installed copy, as a C programmer finds it."""

import re
import shutil

import pytest
import torch
from diffusers import AutoencoderKL
from manual import snippets
from support import BUILD, ROOT, TORCHRUN, output_of

# This also keeps them from the sanitizer builds, whose library a plain client cannot load.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    output_of("cmake", "--install", BUILD, "--prefix", folder)
    return folder


@pytest.fixture
def library(prefix):
    return next(prefix.rglob("libhalotile.so"))


@pytest.fixture
def example(tmp_path):
    """The README's C, which prints only if it fails."""
    (code,) = snippets("../README.md", "c")
    (tmp_path / "example.c").write_text(code)
    return tmp_path / "example.c"


def test_the_library_exports_just_what_the_headers_declare(prefix, library):
    symbols = output_of("nm", "--dynamic", "--defined-only", library)
    headers = "".join(path.read_text() for path in prefix.rglob("*.h"))
    exported = set(re.findall(r"^\w+ [^A] (\w+)", symbols, re.MULTILINE))
    assert exported == set(re.findall(r"^HT_API [^(]*\b(ht_\w+)\(", headers, re.MULTILINE))


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
def test_the_example_builds_through_pkg_config(library, example):
    search = str(library.parent / "pkgconfig")
    flags = output_of("pkg-config", "--cflags", "--libs", "halotile", PKG_CONFIG_PATH=search)
    program = example.with_suffix("")
    output_of("cc", "-std=c99", "-pedantic", "-Werror", example, "-o", program, *flags.split())
    assert output_of(program, LD_LIBRARY_PATH=str(library.parent)) == ""


def test_the_example_builds_through_cmake(prefix, example):
    version = output_of(prefix / "bin" / "halotile", "--version").strip()
    (example.parent / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\n"
        "project(example C)\n"
        f"find_package(halotile {version} REQUIRED)\n"
        "add_executable(example example.c)\n"
        "target_link_libraries(example halotile::halotile)\n"
    )
    build = example.parent / "build"
    output_of(
        "cmake", "-S", example.parent, "-B", build, "-G", "Ninja", CMAKE_PREFIX_PATH=str(prefix)
    )
    output_of("cmake", "--build", build)
    assert output_of(build / "example") == ""


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    build = tmp_path_factory.mktemp("examples")
    strict = "-DCMAKE_C_FLAGS=-Wall -Wextra -pedantic -Werror"
    output_of(
        "cmake",
        "-S",
        ROOT / "examples/c",
        "-B",
        build,
        strict,
        "-G",
        "Ninja",
        CMAKE_PREFIX_PATH=prefix,
    )
    output_of("cmake", "--build", build)
    return build


def on_ranks(count, *command):
    return output_of(*TORCHRUN, "--no-python", f"--nproc-per-node={count}", *command)


def numbers(text):
    return torch.tensor([float(line) for line in text.split()], dtype=torch.float64)


def test_the_example_of_one_op(examples):
    assert numbers(output_of(examples / "one_op")).tolist() == [4, 6, 4, 6, 9, 6, 4, 6, 4]


def test_the_example_of_a_sharded_step(examples):
    source = (ROOT / "examples/c/sharded_step.c").read_text()
    table = re.search(r"targets\[.*?= (.*?);", source, re.DOTALL)[1]
    w = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    (w - numbers(re.sub("[{},]", " ", table)).view(4, 5)).square().mean(1).sum().backward()
    torch.optim.Adam([w], 0.1).step()
    alone = output_of(examples / "sharded_step")
    assert torch.allclose(numbers(alone), torch.cat([w.grad.norm()[None], w]), atol=1e-6)
    assert on_ranks(3, examples / "sharded_step") == alone


def test_the_example_of_a_tiled_decode(examples):
    def made_up(like):
        at = torch.arange(like.numel())
        return ((at * at + len(at)) % 101 - 50).view(like.shape) / 200

    vae = AutoencoderKL(
        block_out_channels=[32, 32],
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
    ).requires_grad_(False)
    vae.load_state_dict({name: made_up(each) for name, each in vae.state_dict().items()})
    wanted = vae.double().decode(made_up(torch.empty(1, 4, 256, 16)).double()).sample
    whole = output_of(examples / "tiled_decode")
    assert torch.allclose(numbers(whole), wanted.flatten(), atol=1e-4)
    assert output_of(examples / "tiled_decode", "5") == whole
    assert on_ranks(2, examples / "tiled_decode") == whole
