"""halotile plan."""

import re
import shutil

import pytest
from simulator import GPUSIM, needs_programs
from support import DEMO, halotile

SD2 = DEMO.with_name("sd2.yaml")


def plan(*arguments, status=0, config=DEMO):
    said = halotile("plan", config, *arguments, status=status)
    header, *rows = (line.split() for line in said.splitlines() if line.startswith(" "))
    return [dict(zip(header, row, strict=True)) for row in rows], said


def test_sharding_divides_what_it_should():
    rows, said = plan("--cards=4", "--memory=24GB", "precision=fp32")
    by_name = {row["sharding"]: row for row in rows}
    whole = 4 * int(re.search(r"(\d+) parameters", said)[1]) / 2**20
    assert float(by_name["none"]["weights"]) == pytest.approx(whole, abs=0.1)
    assert float(by_name["none"]["optimizer"]) == pytest.approx(2 * whole, abs=0.1)
    assert float(by_name["all"]["optimizer"]) == pytest.approx(whole / 2, rel=0.1)
    assert float(by_name["all"]["traffic"]) > float(by_name["gradients"]["traffic"])
    assert "4 x 24576.0 MiB" in said and "fits: ranks=4 sharding=gradients" in said


def test_the_microbatch_is_halved_until_it_fits():
    settings = ["device=cpu", "batch=64", "microbatch=64", "--cards=2"]
    least = min(float(row["total"]) for row in plan(*settings, "--memory=1TB")[0])
    assert "microbatch=32\n" in plan(*settings, f"--memory={int(least) - 1}MiB")[1]
    assert "Nothing fits" in plan(*settings, "--memory=1MiB", status=1)[1]


def test_sd2_fits_eight_cards_and_gradient_checkpointing_shrinks_it():
    (plain, said), (recomputed, _) = (
        plan("--cards=8", "--memory=24GB", f"gradient_checkpointing={each}", config=SD2)
        for each in (False, True)
    )
    assert "865910724 parameters" in said and "sharding=gradients microbatch=32" in said
    assert float(recomputed[0]["activations"]) < 0.4 * float(plain[0]["activations"])


def test_a_batch_far_beyond_this_machine_allocates_nothing():
    rows, _ = plan("batch=1000000", "microbatch=1000000", "--memory=1000TB")
    assert float(rows[0]["activations"]) > 2**20


@pytest.mark.parametrize("option", ["--memory=lots", "--memory=24", "--cards=0"])
def test_bad_options_are_refused(option):
    assert option.partition("=")[0] in halotile("plan", DEMO, option, status=2)


def test_a_model_folder_is_sent_to_the_python_planner(tmp_path):
    assert "python -m halotile.plan" in halotile("plan", tmp_path, status=1)


@needs_programs
@pytest.mark.slow
def test_the_plan_is_within_a_tenth_of_what_the_trainer_allocates(tmp_path):
    settings = ["batch=64", "microbatch=64", "precision=bf16", "device=cuda", "ranks=1"]
    row = plan(*settings, "--memory=24GB")[0][0]
    brief = ["steps=2", "eval_samples=0", "sample_rows=0", f"out={tmp_path}/out"]
    said = halotile("train", DEMO, *settings, *brief, under=[GPUSIM, "--dry"])
    peak = int(re.search(r"held at most (\d+)", said)[1]) / 2**20
    assert float(row["total"]) - float(row["reserve"]) == pytest.approx(peak, rel=0.1)


@needs_programs
@pytest.mark.full
def test_sd2_runs_dry_on_eight_cards_within_its_plan(tmp_path):
    """It writes 17 GB."""
    from caches import make_cache, write_texts

    cache = write_texts(make_cache(tmp_path, size=256), width=1024, tokens=77)
    settings = [f"data={cache}", f"out={tmp_path}/out", "ranks=8", "batch=256", "device=cuda"]
    row = plan(*settings, "--memory=24GB", config=SD2)[0][0]
    settings += [f"sharding={row['sharding']}", "steps=2", "sample_steps=1"]
    dry = [GPUSIM, "--dry", "--gpus=8", "--memory=24GiB"]
    said = halotile("train", SD2, *settings, under=dry, timeout=900)
    shutil.rmtree(tmp_path / "out")
    peaks = [int(each) / 2**20 for each in re.findall(r"held at most (\d+)", said)]
    planned = float(row["total"]) - float(row["reserve"])
    assert peaks == pytest.approx([planned] * 8, rel=0.1)
