"""The compiler's output is as lean as that of the designs which were timed."""

from functools import cache

import pytest
from simulator import BUILD, needs_programs

from bench import machine_code
from bench.machine_code import MOST_OVER_STUDY, STUDIES

pytestmark = [needs_programs, pytest.mark.slow]

# It holds four pieces of its output in registers, since each further block repeats the scores.
OTHER_SPILLS = {"attention_streamed false": 32}


@cache
def kernels():
    return machine_code.kernels(BUILD / "lib" / "libhalotile_cuda.so")


def test_no_kernel_spills_more_than_its_study():
    allowed = OTHER_SPILLS | {name: study.stack_bytes for name, study in STUDIES.items()}
    assert len(kernels()) > 50
    assert not [each for each in kernels() if each.stack_bytes > allowed.get(each.name, 0)]


@pytest.mark.parametrize("name", STUDIES)
def test_a_main_loop_is_as_short_as_its_studys(name):
    ratios = [each.per_matrix_instruction for each in kernels() if each.name == name]
    assert len(ratios) == 2
    assert max(ratios) <= MOST_OVER_STUDY * STUDIES[name].per_matrix_instruction
