"""Prints the public header's declarations as one file, which is the ABI's baseline."""

import subprocess
from pathlib import Path
from typing import Any

from pycparser import CParser, c_generator

ROOT = Path(__file__).resolve().parent.parent
STANDARD = [f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)] + ["size_t"]
Node = Any


def declarations(include: Path = ROOT / "include") -> list[Node]:
    # The system's headers are left out, since only their integer types are used.
    options = ["-E", "-P", "-D__attribute__(x)=", "-D_GCC_WRAP_STDINT_H", "-D_STDDEF_H"]
    command = ["gcc", *options, f"-I{include}", str(include / "halotile/halotile.h")]
    header = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    standard = "".join(f"typedef int {name};" for name in STANDARD)
    return list(CParser().parse(standard + header).ext[len(STANDARD) :])


def as_c(nodes: list[Node]) -> str:
    lines = (f"{c_generator.CGenerator().visit(node)};\n" for node in nodes)
    return "#include <stddef.h>\n#include <stdint.h>\n\n" + "".join(lines)


if __name__ == "__main__":
    print("/* The ABI as it was released, from scripts/header.py. Never edit it. */")
    print(as_c(declarations()), end="")
