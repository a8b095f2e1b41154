"""Registers, spills and main loops of the CUDA backend's sm_80 code, beside those of the studies.

A kernel's main loop is the one with the most matrix instructions. What is counted is its usual
trip: the shortest way round that passes every one of those and every copy, which leaves out
rescaling, ragged edges and polls.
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
MOST_OVER_STUDY = 1.1


@dataclass
class Study:
    stack_bytes: int
    per_matrix_instruction: float


# From the designs in tests/gpusim/studies/sm80, which were timed on an H100; nvcc 13.0.
STUDIES = {
    "attention_forward Forward40": Study(0, 5.52),
    "attention_forward Forward64": Study(0, 4.04),
    "attention_forward Forward64FewKeys": Study(16, 4.62),
    "attention_forward Forward128": Study(32, 2.91),
    "attention_backward Backward40": Study(8, 3.39),
    "attention_backward Backward64": Study(0, 3.00),
    "attention_backward Backward64FewKeys": Study(0, 3.46),
    "attention_backward Backward128": Study(0, 2.63),
    "conv_patches 64": Study(0, 1.47),
    "conv_patches 32": Study(0, 1.78),
}


@dataclass
class Instruction:
    opcode: str
    conditional: bool
    target: int | None


@dataclass
class Kernel:
    name: str  # without its dtype
    dtype: str
    registers: int
    stack_bytes: int
    main_loop: Counter[str]

    @property
    def per_matrix_instruction(self) -> float:
        return self.main_loop.total() / self.main_loop["HMMA"]


def name_and_dtype(signature: str) -> tuple[str, str]:
    plain = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", signature)
    name, *arguments = re.findall(r"\w+", re.split(r"\(|, Config<|, Derived<", plain)[0])
    dtypes = [each for each in arguments if each in ("Bf16", "Fp16", "Tf32", "float")]
    rest = [each for each in arguments if each not in dtypes]
    return " ".join([name, *rest]), "".join(dtypes).lower().replace("float", "fp32")


def dump(option: str, library: Path) -> str:
    path = {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    command = ["cuobjdump", "-arch", "sm_80", option, str(library)]
    text = subprocess.check_output(command, text=True, env=os.environ | path)
    return subprocess.check_output(["c++filt"], input=text, text=True)


def parse(sass: str) -> list[Instruction]:
    return [
        Instruction(
            opcode,
            bool(guard) or "," in operands,
            int(operands.split()[-1], 16) // 16 if opcode == "BRA" else None,
        )
        for guard, opcode, operands in INSTRUCTION.findall(sass)
    ]


def rank(mix: Counter[str]) -> tuple[int, int, int]:
    return mix["HMMA"], mix["LDGSTS"], -mix.total()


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


def main_loop(code: list[Instruction]) -> Counter[str]:
    trips = [
        usual_trip(code, each.target, at)
        for at, each in enumerate(code)
        if each.target is not None and each.target < at
    ]
    return max(trips, key=rank, default=Counter())


def kernels(library: Path) -> list[Kernel]:
    resources = re.findall(r"Function (.*):\n\s*REG:(\d+) STACK:(\d+)", dump("-res-usage", library))
    usage = {signature: (int(registers), int(stack)) for signature, registers, stack in resources}
    found = []
    for function in dump("-sass", library).split("Function : ")[1:]:
        signature = function.partition("\n")[0].strip()
        loop = main_loop(parse(function)) if "HMMA" in function else Counter()
        found.append(Kernel(*name_and_dtype(signature), *usage[signature], loop))
    return sorted(found, key=lambda kernel: (kernel.name, kernel.dtype))
