"""The simulator's counts at the benchmarks' shapes."""

import pytest
from simulator import BUILD, needs_programs

from bench import evidence, rows

pytestmark = [needs_programs, pytest.mark.full]
ROWS = [row for _, row in rows.chosen(rows.GPU_SHAPES, "forward", "") if not row.get("vendor")]
# LayerNorm and linear attention fall short of the others, as docs/performance.md says.
TRAFFIC = {"group_norm": 1.1, "geglu": 1.1, "small": 1.1, "layer_norm": 1.45}
CONFLICTS = {"linear_attention": 0.02}  # an instruction


@pytest.mark.parametrize("row", ROWS, ids=rows.title)
def test_no_bank_conflict_in_a_main_loop_and_no_needless_traffic(row):
    launches, traffic = evidence.measure(BUILD, row)
    instructions = sum(each["instructions"] for each in launches)
    assert (
        launches and evidence.conflicts(launches)[0] <= CONFLICTS.get(row["op"], 0) * instructions
    )
    if row["op"] in TRAFFIC:
        assert 1 <= traffic[0] <= TRAFFIC[row["op"]]
