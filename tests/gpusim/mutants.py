"""Deletes barriers, waits and fences from the PTX inside a binary, one at a time."""

import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

# What is left of a statement that matches. It is never longer, so nothing in the binary moves.
REWRITES = [
    (r"mbarrier\.(?:try|test)_wait\S*\s+([%\w]+).*", r"setp.eq.b32 \1,0,0"),
    (r"(ld|st|atom|red)\.(?:acquire|release|acq_rel)(.*)", r"\1.relaxed\2"),
    (r"(?:bar|barrier|fence|membar|mbarrier\.arrive)\b.*", ""),
    (r"(?:cp\.async(?:\.bulk)?|wgmma)\.(?:fence|commit_group|wait_group|wait_all).*", ""),
]
SEEDS = range(4)


@dataclass
class Mutant:
    symbol: str
    offset: int
    code: str
    line: str
    replacement: str
    cases: list = field(default_factory=list)  # those that run the statement
    twins: list = field(default_factory=list)  # further mutants, made along with it

    @property
    def opcode(self):
        return next(word for word in self.code.split() if not word.startswith("@"))

    def __str__(self):
        return f"{self.code} at {self.line} in {self.symbol[:120]}"


def rewrite(code):
    guard, statement = re.fullmatch(r"(@\S+\s+)?(.*)", code, re.DOTALL).groups("")
    for pattern, replacement in REWRITES:
        if match := re.fullmatch(pattern, statement, re.DOTALL):
            text = guard + match.expand(replacement) if replacement else ""
            return text.ljust(len(code))
    return None


def find(coverage_by_case):
    """A mutant for each statement that some case runs. Cases come quickest first."""
    found = {}
    for case, launches in coverage_by_case.items():
        for launch in launches:
            for statement in launch["statements"]:
                if replacement := rewrite(statement["code"]):
                    mutant = Mutant(launch["symbol"], **statement, replacement=replacement)
                    found.setdefault((mutant.symbol, mutant.offset), mutant).cases.append(case)
    return list(found.values())


def by_source_line(found):
    """One mutant for all the copies of a line that templates and unrolling have made."""
    first = {}
    for mutant in found:
        leader = first.setdefault((mutant.line, mutant.opcode), mutant)
        if leader is not mutant:
            leader.twins.append(mutant)
            leader.cases += [case for case in mutant.cases if case not in leader.cases]
    return list(first.values())


def apply(binary, mutant):
    changed = bytearray(binary)
    for each in (mutant, *mutant.twins):
        start = entry_of(binary, each.symbol) + each.offset
        end = start + len(each.replacement)
        assert binary[start:end].decode() == each.code
        changed[start:end] = each.replacement.encode()
    return bytes(changed)


@lru_cache(256)
def entry_of(binary, symbol):
    # Beside machine code lies a copy for debuggers, whose lines end in zeros.
    return re.search(rf"\.entry {symbol}\([\n)]".encode(), binary).start() + len(".entry ")


def survivors(path, mutants, run_case):
    """`run_case(changed_copy, case, seed)` runs the simulator, and returns its result."""
    binary = path.read_bytes()

    def survives(mutant):
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder) / path.name
            copy.write_bytes(apply(binary, mutant))
            copy.chmod(0o755)
            for seed in SEEDS:
                for case in mutant.cases:
                    result = run_case(copy, case, seed)
                    # A mutant that cannot be read, or that crashes the simulator, proves nothing.
                    assert "unsupported" not in result.stderr, f"{mutant}: {result.stderr}"
                    assert result.returncode in (0, 1, 70), f"{mutant}: {result.stderr}"
                    if result.returncode != 0:
                        return False
        return True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        fates = list(pool.map(survives, mutants))
    return [mutant for mutant, survived in zip(mutants, fates, strict=True) if survived]
