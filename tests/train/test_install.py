"""An installed copy, as a C programmer finds it."""

import os
import re
import shutil
import subprocess

import pytest
from support import BUILD, PATIENCE, ROOT

# This also keeps them from the sanitizer builds, whose library a plain client cannot load.
pytestmark = pytest.mark.slow


def run(*command, **env):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env=os.environ | env
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", folder)
    return folder


@pytest.fixture
def library(prefix):
    return next(prefix.rglob("libhalotile.so"))


@pytest.fixture
def example(tmp_path):
    """The README's C, which prints only if it fails."""
    code = re.search(r"```c\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.c").write_text(code)
    return tmp_path / "example.c"


def test_the_library_exports_just_what_the_headers_declare(prefix, library):
    symbols = run("nm", "--dynamic", "--defined-only", library)
    headers = "".join(path.read_text() for path in prefix.rglob("*.h"))
    exported = set(re.findall(r"^\w+ [^A] (\w+)", symbols, re.MULTILINE))
    assert exported == set(re.findall(r"^HT_API [^(]*\b(ht_\w+)\(", headers, re.MULTILINE))


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
def test_the_example_builds_through_pkg_config(library, example):
    search = str(library.parent / "pkgconfig")
    flags = run("pkg-config", "--cflags", "--libs", "halotile", PKG_CONFIG_PATH=search)
    program = example.with_suffix("")
    run("cc", "-std=c99", "-pedantic", "-Werror", example, "-o", program, *flags.split())
    assert run(program, LD_LIBRARY_PATH=str(library.parent)) == ""


def test_the_example_builds_through_cmake(prefix, example):
    version = run(prefix / "bin" / "halotile", "--version").strip()
    (example.parent / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\n"
        "project(example C)\n"
        f"find_package(halotile {version} REQUIRED)\n"
        "add_executable(example example.c)\n"
        "target_link_libraries(example halotile::halotile)\n"
    )
    build = example.parent / "build"
    run("cmake", "-S", example.parent, "-B", build, "-G", "Ninja", CMAKE_PREFIX_PATH=str(prefix))
    run("cmake", "--build", build)
    assert run(build / "example") == ""
