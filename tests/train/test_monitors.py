"""Evaluation at intervals, and what a run reports about itself."""

import os
import runpy
import signal
import sys
import time

import pytest
from caches import write_photos
from replays import read_trace
from support import PATIENCE, ROOT, TINY_MODEL, ranks_of, wait_until


def test_evaluation_at_intervals_changes_nothing_else(work, unbroken):
    results = work.train(eval_every=3, ranks=2).results()
    assert [line["step"] for line in work.evaluations()] == [3, 6, 8]
    assert results.keys() - unbroken.results().keys() == {"step-000003.png", "step-000006.png"}
    assert all(results[key] == value for key, value in unbroken.results().items())
    earlier = work.evaluations()
    assert work.train(eval_every=3, resume=6).evaluations() == earlier
    assert "step-000006.png" not in work.said


def test_sigterm_during_evaluation_saves_and_the_next_run_makes_up_for_it(work, unbroken):
    process = work.start(3, eval_every=3, sample_rows=256, sample_steps=1000, ranks=2)
    process.send_signal(signal.SIGTERM)
    assert process.wait(PATIENCE) == 130
    assert work.checkpoint(3).exists() and work.evaluations() == []
    results = work.train(eval_every=3).results()
    assert [line["step"] for line in work.evaluations()] == [3, 6, 8]
    assert all(results[key] == value for key, value in unbroken.results().items())


def test_held_out_pictures_are_never_trained_on(work):
    model = {key: value for key, value in TINY_MODEL.items() if key != "num_class_embeds"}
    work.configure(model=model, data=str(write_photos(work.folder / "photos")), label_dropout=0)
    work.train(hold_out=2, steps=1, batch=14, trace=True)
    assert len(read_trace(work, 1)["pixels"].unique(dim=0)) == 5
    assert work.evaluations()[0]["samples"] == 2
    assert "hold_out is 1" in work.refusal(hold_out=1, steps=2)


def test_a_stalled_rank_shows_as_the_others_wait(work, unbroken):
    process = work.start(2, steps=100000, ranks=2, save_every=0)
    slow, begun = ranks_of(process)[1], time.monotonic()

    def longest():
        return max(line["rank_wait_seconds"] for line in work.metrics())

    # A pause that falls between two steps belongs to neither.
    while longest() < 0.2:
        assert time.monotonic() < begun + PATIENCE
        os.kill(slow, signal.SIGSTOP)
        time.sleep(0.3)
        os.kill(slow, signal.SIGCONT)
        lines = work.lines_logged()
        wait_until(lambda lines=lines: work.lines_logged() > lines + 3)
    assert all(line["rank_wait_seconds"] == 0 for line in unbroken.metrics())


def test_slow_pictures_show_as_a_wait_for_data(work, unbroken):
    model = {key: value for key, value in TINY_MODEL.items() if key != "num_class_embeds"}
    photos = write_photos(work.folder / "photos", 1, [(1500, 1500)])
    work.configure(model=model, data=str(photos), label_dropout=0, sample_rows=0)

    def share(run):
        lines = run.metrics()
        seconds = sum(9 / line["images_per_second"] for line in lines)
        return sum(line["data_wait_seconds"] for line in lines) / seconds

    assert 1 >= share(work.train(steps=2)) > share(unbroken) >= 0


def test_memory_and_time_left_are_logged(unbroken):
    lines = unbroken.metrics()
    assert lines[-1]["seconds_left"] == 0 and all(line["seconds_left"] >= 0 for line in lines)
    memory = [line["memory_mib"] for line in lines]
    assert memory == sorted(memory) and 1 < memory[0] < 1000


@pytest.mark.parametrize("name", ["loss.svg", "evaluation.jsonl"])
def test_a_path_in_the_way_is_found_before_step_1(work, name):
    (work.out / name).mkdir(parents=True)
    assert f'{name}" is a folder' in work.refusal()


def test_checkpoints_that_will_not_fit_are_refused_before_step_1(work):
    said = work.refusal(steps=999_999_999, save_every=1, keep_checkpoints=999_999_999)
    assert "MiB a checkpoint" in said and "lower keep_checkpoints" in said


@pytest.mark.slow
def test_the_example_follows_the_logs_into_tensorboard(work, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    work.train(eval_every=4)
    with (work.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    monkeypatch.setattr(sys, "argv", ["follow", str(work.out), "--once"])
    runpy.run_path(str(ROOT / "examples/follow_metrics.py"), run_name="__main__")
    board = EventAccumulator(str(work.out / "tensorboard")).Reload()
    for name, lines in (("loss", work.metrics()), ("held_out_loss", work.evaluations())):
        shown = {each.step: each.value for each in board.Scalars(name)}
        assert shown == pytest.approx({line["step"]: line["loss"] for line in lines})
    assert [each.step for each in board.Images("guidance 2.0")] == [4, 8]
