"""The compiler's output is as lean as that of the designs which were timed."""

from functools import cache

import pytest
from simulator import BUILD, needs_programs, records

from bench import machine_code
from bench.studies import MOST_OVER_STUDY, STUDIES

pytestmark = [needs_programs, pytest.mark.slow]

# It holds four pieces of its output in registers, since each further block repeats the scores.
OTHER_SPILLS = {"attention_streamed false": 32}
WATCHDOG_BYTES = 8


@cache
def kernels(architecture):
    return machine_code.kernels(BUILD / "lib" / "libhalotile_cuda.so", architecture)


@pytest.mark.parametrize("architecture", STUDIES)
def test_no_kernel_spills_more_than_its_study_or_is_serialised(architecture):
    allowed = {name: study.stack_bytes for name, study in STUDIES[architecture].items()}
    found = kernels(architecture)
    assert len(found) > 50
    assert not [
        each for each in found if each.stack_bytes > (allowed | OTHER_SPILLS).get(each.name, 0)
    ]
    assert not [each for each in found if each.serialised]


@pytest.mark.parametrize(
    ("architecture", "name"),
    [(each, name) for each, studies in STUDIES.items() for name in studies],
)
def test_a_main_loop_is_as_short_as_its_studys(architecture, name):
    study, twins = (
        STUDIES[architecture][name],
        [each for each in kernels(architecture) if each.name == name],
    )
    assert len(twins) == 2
    for each in twins:
        assert (
            each.per_matrix_instruction
            <= MOST_OVER_STUDY[architecture] * study.per_matrix_instruction
        )
        assert study.matrix_instructions in (0, each.matrix_instructions)


def test_hoppers_blocks_have_the_threads_and_stages_of_their_studies():
    program = BUILD / "bin" / "kernels_tests"
    _, launches = records("counters", program, "--gtest_filter=Hopper*.Tiles*", dry=True)
    blocks = {machine_code.name_and_dtype(each["kernel"])[0]: each for each in launches}
    for name, study in STUDIES["sm_90a"].items():
        assert blocks[name]["block"][0] == study.threads, name
        assert blocks[name]["shared_bytes"] - study.shared_bytes in (0, WATCHDOG_BYTES), name
