"""Today's header and library against the ABI that was released."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from pycparser import c_ast, c_generator
from support import BUILD, ROOT, output_of

from scripts.header import as_c, declarations

FROZEN = Path(__file__).with_name("frozen")
LIBRARY = BUILD / "lib/libhalotile.so"
PRINTED = """refused: 1
convolved: 11 6 30 14
norm: 10, in our memory: 1
blocks left: 0
latent channels: 16, then 7
"""

# This also keeps them from the sanitizer builds, whose library a plain client cannot load.
pytestmark = pytest.mark.slow
needs_abidiff = pytest.mark.skipif(not shutil.which("abidiff"), reason="abidiff is not installed")
text_of = c_generator.CGenerator().visit


def is_function(node):
    return isinstance(node.type, c_ast.FuncDecl)


def growing_structs(nodes):
    structs = [getattr(node.type, "type", None) for node in nodes]
    structs = [each for each in structs if isinstance(each, c_ast.Struct) and each.decls]
    return {each.name: each for each in structs if each.decls[0].name == "struct_size"}


def stub_library(nodes, path):
    """With the types that abidiff reads, which a build for users leaves out."""
    bodies = "".join(f"{text_of(node)} {{}}\n" for node in nodes if is_function(node))
    path.with_suffix(".c").write_text(as_c(nodes) + bodies)
    output_of("cc", "-g", "-w", "-shared", "-fPIC", path.with_suffix(".c"), "-o", path)
    return path


def breaks(include, scratch):
    """What the header there would break. abidiff cannot see constants, and would take a field in a
    struct's old padding for growth; so the compiler checks those, and abidiff gets no new field."""
    old, new = declarations(FROZEN), declarations(include)
    enums = [node.type.values for node in old if isinstance(node.type, c_ast.Enum)]
    claims = [f"{each.name} == {text_of(each.value)}" for enum in enums for each in enum]
    source, structs = as_c(new), growing_structs(new)
    for name, was in growing_structs(old).items():
        if name in structs and (added := structs[name].decls[len(was.decls) :]):
            fields = "".join(f"{text_of(each)};" for each in was.decls)
            claims.append(f"offsetof({name}, {added[0].name}) >= sizeof(struct {{{fields}}})")
            del structs[name].decls[len(was.decls) :]
    source += "".join(f'_Static_assert({each}, "{each}");\n' for each in claims)
    (scratch / "claims.c").write_text(source)
    libraries = stub_library(old, scratch / "old.so"), stub_library(new, scratch / "new.so")
    commands = [
        ["cc", "-fsyntax-only", scratch / "claims.c"],
        ["abidiff", "--harmless", "--no-added-syms", "--leaf-changes-only", *libraries],
    ]
    runs = [subprocess.run(each, capture_output=True, text=True, check=False) for each in commands]
    return "".join(each.stdout + each.stderr for each in runs if each.returncode != 0)


@needs_abidiff
def test_the_header_breaks_nothing(tmp_path):
    assert breaks(ROOT / "include", tmp_path) == ""


@needs_abidiff
@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("} ht_gemm_args;", "int64_t more; } ht_gemm_args;", None),
        ("ht_status ht_barrier", "ht_status ht_more(void); ht_status ht_barrier", None),
        ("} ht_gemm_args;", "int32_t in_padding; } ht_gemm_args;", "in_padding"),
        ("} ht_message;", "int64_t more; } ht_message;", "ht_message"),
        ("int32_t rms;", "float rms;", "rms"),
        ("int32_t rms;", "int32_t renamed;", "renamed"),
        ("int32_t rms;", "int32_t first; int32_t rms;", "first"),
        ("ht_fill(float", "ht_fill(double", "ht_fill"),
        ("ht_barrier", "ht_fence", "ht_barrier"),
        ("HT_TIMEOUT = 6", "HT_TIMEOUT = 11", "HT_TIMEOUT"),
    ],
)
def test_only_growth_passes_that_check(tmp_path, before, after, complaint):
    text = (FROZEN / "halotile/halotile.h").read_text()
    assert text.count(before) == 1
    (tmp_path / "halotile").mkdir()
    (tmp_path / "halotile/halotile.h").write_text(text.replace(before, after))
    found = breaks(tmp_path, tmp_path)
    assert complaint in found if complaint else found == ""


def test_the_library_has_every_entry_under_its_first_name_and_version():
    exported = re.findall(r" T (\w+)@@?HALOTILE_1$", output_of("nm", "-D", LIBRARY), re.MULTILINE)
    assert {node.name for node in declarations(FROZEN) if is_function(node)} <= set(exported)
    assert re.search(r"SONAME +libhalotile\.so\.1\n", output_of("objdump", "-p", LIBRARY))


@pytest.mark.parametrize("include", [FROZEN, ROOT / "include"], ids=["frozen", "recompiled"])
def test_a_client_of_the_release_runs(tmp_path, include):
    options = ["-std=c99", "-pedantic", "-Wall", "-Werror", f"-I{include}"]
    output_of("cc", *options, FROZEN / "client.c", LIBRARY, "-o", tmp_path / "client")
    assert output_of(tmp_path / "client", LD_LIBRARY_PATH=LIBRARY.parent) == PRINTED
