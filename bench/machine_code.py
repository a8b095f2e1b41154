"""Registers, spills and main loops of the CUDA backend's machine code.

A kernel's main loop is the innermost one with the most matrix instructions. What is counted is
its usual trip: the shortest way round that passes every one of those and every copy, which leaves
out rescaling, ragged edges and polls.
"""

import os
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent / ".venv/disassembler/nvidia/cu13/bin"
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+ )?\s*([A-Z0-9_]+)(.*?);")
MATRIX_OPCODES = ("HMMA", "HGMMA")


@dataclass
class Instruction:
    opcode: str
    conditional: bool
    target: int | None
    ends_a_group: bool  # of wgmma, which can then be waited for


@dataclass
class Kernel:
    name: str  # without its dtype
    dtype: str
    registers: int
    stack_bytes: int
    main_loop: Counter[str]
    serialised: bool  # each wgmma waits for the one before

    @property
    def matrix_instructions(self) -> int:
        return rank(self.main_loop)[0]

    @property
    def per_matrix_instruction(self) -> float:
        return self.main_loop.total() / self.matrix_instructions


def name_and_dtype(signature: str) -> tuple[str, str]:
    plain = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", signature)
    name, *arguments = re.findall(r"\w+", re.split(r"\(|, Config<|, Derived<", plain)[0])
    dtypes = [each for each in arguments if each in ("Bf16", "Fp16", "Tf32", "float")]
    rest = [each for each in arguments if each not in dtypes]
    return " ".join([name, *rest]), "".join(dtypes).lower().replace("float", "fp32")


def dump(option: str, library: Path, architecture: str) -> str:
    path = {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    command = ["cuobjdump", "-arch", architecture, option, str(library)]
    text = subprocess.check_output(command, text=True, env=os.environ | path)
    return subprocess.check_output(["c++filt"], input=text, text=True)


def parse(sass: str) -> list[Instruction]:
    return [
        Instruction(
            opcode,
            bool(guard) or "," in operands,
            int(operands.split()[-1], 16) // 16 if opcode == "BRA" else None,
            "gsb0" in operands,
        )
        for guard, opcode, operands in INSTRUCTION.findall(sass)
    ]


def rank(mix: Counter[str]) -> tuple[int, int, int]:
    return sum(mix[each] for each in MATRIX_OPCODES), mix["LDGSTS"], -mix.total()


def usual_trip(code: list[Instruction], first: int, last: int) -> Counter[str]:
    @cache
    def best_from(at: int) -> Counter[str]:
        mix = Counter(["BRA"])
        while (target := code[at].target) is None:
            mix[code[at].opcode] += 1
            at += 1
        if at == last:
            return mix
        ways = [target] if at < target <= last else []
        if code[at].conditional or not ways:
            ways.append(at + 1)
        return mix + max(map(best_from, ways), key=rank)

    return best_from(first)


def loops(code: list[Instruction]) -> list[range]:
    """Those with a matrix instruction. A barrier's poll lies out of line, and its way back is no
    loop."""
    return [
        range(each.target, at + 1)
        for at, each in enumerate(code)
        if each.target is not None
        and any(inner.opcode in MATRIX_OPCODES for inner in code[each.target : at])
        and not any(
            before.opcode == "SYNCS" for before in code[at - 2 : at] if not each.conditional
        )
    ]


def main_loop(code: list[Instruction]) -> Counter[str]:
    found = loops(code)
    if any(each.opcode == "HGMMA" for each in code):  # a persistent kernel's tiles are a loop too
        found = [
            loop
            for loop in found
            if not any(other != loop and other[0] in loop and other[-1] in loop for other in found)
        ]
    return max((usual_trip(code, loop[0], loop[-1]) for loop in found), key=rank, default=Counter())


def is_serialised(code: list[Instruction]) -> bool:
    products = [each for each in code if each.opcode == "HGMMA"]
    return bool(products) and all(each.ends_a_group for each in products)


def kernels(library: Path, architecture: str) -> list[Kernel]:
    usage = {
        signature: (int(registers), int(stack))
        for signature, registers, stack in re.findall(
            r"Function (.*):\n\s*REG:(\d+) STACK:(\d+)", dump("-res-usage", library, architecture)
        )
    }
    found = []
    for function in dump("-sass", library, architecture).split("Function : ")[1:]:
        signature = function.partition("\n")[0].strip()
        if architecture == "sm_90a" and "_sm90" not in signature:  # cuobjdump adds sm_90's code
            continue
        code = parse(function) if "MMA" in function else []
        found.append(
            Kernel(
                *name_and_dtype(signature), *usage[signature], main_loop(code), is_serialised(code)
            )
        )
    return sorted(found, key=lambda kernel: (kernel.name, kernel.dtype))
