"""The estimate of an H100's time, and what the library says of its launches for it."""

import json
import re

import pytest
from simulator import BUILD, needs_programs, run

from bench import estimate, rows

pytestmark = [needs_programs, pytest.mark.slow]

ROWS = [row for _, row in rows.chosen(rows.GPU_SHAPES, "forward", "")]
# Whole tiles, and too much for the simulator's cache to hide a second reading of a norm's input.
SMALL = {"batch": 1, "heads": 2, "queries": 256, "keys": 256, "side": 64, "rows": 2048}
SMALL |= {"inputs": 128, "outputs": 128}
COUNTED = "x 4096 x 64|3x3, 320@|stride 2|1x1|upsample then|640@64|LN, 8|geglu|^add|bias gr|AdamW"


def works(folder, row, mode, **options):
    """With the simulator's counts in each launch's line."""
    shapes, timeline, counters = (folder / name for name in ("shapes", "timeline", "counters"))
    shapes.write_text(json.dumps([row]))
    workload = [BUILD / "bin/kernel_bench", "cuda", shapes, f"0/{mode}"]
    done = run(*workload, timeline=timeline, counters=counters, **options)
    assert done.returncode == 0, done.stderr
    lines = estimate.read_timeline(timeline)
    launches = [line for line in lines if line["what"].startswith("_Z")]
    for line, counted in zip(launches, estimate.read_timeline(counters), strict=True):
        assert line["what"] == counted["symbol"]
        line |= counted
    return estimate.works_of(lines)


@pytest.mark.full
@pytest.mark.parametrize(
    "row", [row for row in ROWS if re.search(COUNTED, rows.title(row))], ids=rows.title
)
def test_the_library_says_what_the_simulator_counts(tmp_path, row):
    found = works(tmp_path, rows.shrunk(row, SMALL), "training")

    def counted(name):
        return sum(line.get(name, 0) for work in found for line in work.lines)

    if counted("multiply_adds") > 0:
        said, wanted = sum(work.multiply_adds for work in found), counted("multiply_adds")
    else:
        said, wanted = sum(work.bytes for work in found), 32 * counted("global_sectors_missed")
    assert said == pytest.approx(wanted, rel=0.1)


@pytest.mark.full
@pytest.mark.parametrize(
    "row",
    [row for row in ROWS if "hopper_study_us" in row or row["op"] == "group_norm"],
    ids=rows.title,
)
def test_the_estimate_of_one_op_is_near_its_studys_time(tmp_path, row):
    found = [work for work in works(tmp_path, row, "forward", dry=True) if work.kind != "scattered"]
    study = row.get("hopper_study_us", row.get("study_us"))[0] / 1000
    # The study of folded upsampling does not time the folding.
    assert 0.95 < estimate.milliseconds(found, False) / study < (1.3 if "upsample" in row else 1.1)


def test_a_decode_folds_its_upsampling_and_is_within_its_target(tmp_path):
    found = estimate.kl_decode(BUILD, tmp_path)
    # By the plain formula there are 5.24e12, of which 1.39e12 follow an upsampling.
    folded = 5.24e12 - 1.39e12 * 5 / 9
    assert sum(work.multiply_adds for work in found) == pytest.approx(folded, rel=0.02)
    assert estimate.milliseconds(found, steady=True) <= 18


@pytest.mark.full
def test_a_training_step_touches_its_gradients_no_more_than_it_must(tmp_path):
    found = estimate.sd2_step(BUILD, tmp_path)
    assert sum(work.bytes for work in found if work.kind == "memset") < 1e8
    # The norm reads 4 bytes a parameter, and AdamW moves 30.
    moved = sum(work.bytes for work in found if work.kind == "optimizer")
    assert moved == pytest.approx(866e6 * 34, rel=0.01)
    assert estimate.milliseconds(found, steady=False) <= 95
