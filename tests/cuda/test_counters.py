"""The simulator's counts at the benchmarks' shapes."""

import pytest
from simulator import BUILD, needs_programs

from bench import evidence, rows

pytestmark = [needs_programs, pytest.mark.full]
ROWS = [row for _, row in rows.chosen(rows.GPU_SHAPES, "forward", "") if not row.get("vendor")]


@pytest.mark.parametrize("row", ROWS, ids=rows.title)
def test_no_bank_conflict_in_a_main_loop_and_no_needless_traffic(row):
    launches, traffic = evidence.measure(BUILD, row)
    assert launches and evidence.conflicts(launches)[0] == 0
    if row["op"] in ("group_norm", "layer_norm", "geglu", "small"):
        assert 1 <= traffic[0] <= 1.1
