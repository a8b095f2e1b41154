"""The simulator prints what an H100 printed."""

import pytest
from simulator import HERE, needs_programs, passes, program, run

pytestmark = needs_programs

PROBES = sorted(path.stem for path in (HERE / "probes").glob("*.expected"))
SM80_PROBES = ["mma", "ldmatrix", "scalar", "approx", "warp", "block"]

# The assembler fuses a mul and an add that lack .rn, which the PTX does not show. Our kernels are
# built with -fmad=false, so they hold no such pair.
WAIVED = {"scalar": ("mul.f32_t,a,b;add", "mul.f16x2_t,a,b;add"), "scalar_sm90": ("mul.bf16x2_t",)}


def recorded(probe):
    return (HERE / "probes" / f"{probe}.expected").read_text().splitlines()


def check_lines(probe, output):
    # A case that differs from its model adds an indented line with the operands.
    printed = [line for line in output.splitlines() if not line.startswith("  a=")]
    differing = [want for got, want in zip(printed, recorded(probe), strict=True) if got != want]
    waived = [line for line in recorded(probe) if line.startswith(WAIVED.get(probe, ()))]
    assert differing == waived
    assert len(waived) == len(WAIVED.get(probe, ()))


@pytest.mark.parametrize("probe", PROBES)
def test_probe_prints_what_the_h100_did(probe):
    result = run(program(f"probes/{probe}"), exact=True)
    assert result.returncode == 0, result.stderr
    check_lines(probe, result.stdout)


@pytest.mark.parametrize("probe", SM80_PROBES)
def test_probe_on_another_architecture_and_seed(probe):
    check_lines(probe, passes(program(f"probes/{probe}"), exact=True, arch="sm_86", seed=5))


def test_at_most_one_line_in_fifty_is_waived():
    assert 50 * sum(map(len, WAIVED.values())) <= sum(len(recorded(probe)) for probe in PROBES)


def test_tensor_cores_round_differently_without_exact():
    assert "model=DIFFERS" in passes(program("probes/mma"))
