"""Signals, dying ranks and the terminal."""

import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest
from support import PATIENCE, PROGRAM, Workspace, halotile, has_ended, ranks_of, wait_until

ENDLESS = {"steps": 10**6, "lr_schedule": "constant", "save_every": 0}


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_m2_when_a_rank_dies_the_others_name_it_and_leave_nothing(work, victim):
    shared_memory = set(os.listdir("/dev/shm"))
    process = work.start(2, ranks=3, **ENDLESS)
    ranks = ranks_of(process)
    os.kill(ranks[victim], signal.SIGKILL)
    said = process.communicate(timeout=PATIENCE)[1]

    assert process.returncode == 1
    assert f"rank {victim} was ended by signal 9" in said
    for survivor in {0, 1, 2} - {victim}:
        assert re.search(f"error on rank {survivor}: .*rank {victim} of 3 died", said), said
    assert all(map(has_ended, ranks))
    assert set(os.listdir("/dev/shm")) <= shared_memory


def test_the_ranks_end_with_the_program(work):
    process = work.start(2, ranks=2, **ENDLESS)
    ranks = ranks_of(process)
    assert len(ranks) == 2
    process.kill()
    wait_until(lambda: all(map(has_ended, ranks)))


STOPS = {
    "ctrl_c": lambda process: os.killpg(process.pid, signal.SIGINT),
    "sigterm": lambda process: process.terminate(),
    "one_rank_told": lambda process: os.kill(ranks_of(process)[1], signal.SIGTERM),
}


@pytest.mark.parametrize("how", STOPS)
def test_an_interrupt_saves_and_stops(work, data, how):
    process = work.start(3, ranks=2, **ENDLESS)
    STOPS[how](process)
    said = process.communicate(timeout=PATIENCE)[1]
    step = work.metrics()[-1]["step"]
    assert process.returncode == 130
    assert f"stopped and saved at step {step}" in said and "error" not in said

    keys = ENDLESS | {"steps": step + 2}
    assert f"resuming from step {step}" in work.train(ranks=3, **keys).said
    (work.folder / "unbroken").mkdir()
    assert work.results() == Workspace(work.folder / "unbroken", data).train(**keys).results()


def test_a_second_interrupt_ends_a_stuck_run(work):
    process = work.start(2, ranks=2, **ENDLESS)
    ranks = ranks_of(process)
    os.kill(ranks[1], signal.SIGSTOP)
    wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    assert process.returncode == 130
    assert all(map(has_ended, ranks))


def test_the_time_limit_saves_and_still_samples(work):
    work.train(ranks=2, max_minutes=0.002, **ENDLESS)
    step = work.metrics()[-1]["step"]
    assert f"reached max_minutes and saved at step {step}" in work.said
    assert (work.out / "samples" / f"step-{step:06}.png").exists()


def test_two_runs_cannot_share_a_folder(work):
    process = work.start(1, **ENDLESS)
    assert "another run is using" in work.train(status=1).said
    assert process.poll() is None


def test_a_terminal_gets_a_progress_bar(work):
    ours, theirs = pty.openpty()
    process = subprocess.Popen([PROGRAM, *work.arguments({"ranks": 2})], stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how a terminal says that the other side has closed
        while piece := os.read(ours, 4096):
            shown += piece
    os.close(ours)
    assert process.wait(PATIENCE) == 0
    bar = rb"\r\x1b\[Jtrain \[#*\.+\] 1/8  loss \d\.\d+  [\d.]+ images/s  \d+:\d\d left\r\n"
    bar += rb"lr 0.001  norm [\d.]+  [\d.]+ GiB  waits \d+% for data, \d+% for ranks\x1b\[A\r"
    assert re.search(bar, shown), shown


@pytest.mark.parametrize("first", [0, 1, 2])
def test_closed_standard_streams_spoil_nothing(work, unbroken, first):
    halotile(*work.arguments({"ranks": 2}), preexec_fn=lambda: os.closerange(first, 3))
    assert work.results() == unbroken.results()
