"""The control channel, as others on the network see it. Everything here stays on the loopback."""

import random
import socket
import struct
from contextlib import ExitStack
from pathlib import Path

import jobs
import pytest
from harm import FOREVER, TEST_RANK, events
from wire import (
    ADMITTED,
    CALL,
    HELLO,
    PROTOCOL,
    TOKEN,
    answer_to,
    hello,
    listening,
    message,
    open_door,
)


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def job(port):
    with jobs.job(
        "shm", 2, {"HALOTILE_ADDRESS": f"127.0.0.1:{port}", "HALOTILE_TOKEN": TOKEN}
    ) as made:
        yield made


def test_it_listens_at_its_address_and_only_until_all_have_joined(job, port):
    open_door(job, FOREVER)
    assert listening(job.processes[0]) == [("127.0.0.1", port)]
    job.start(1, [TEST_RANK, 0, FOREVER])
    job.wait_until(lambda: "joined" in events(job, 0) and "joined" in events(job, 1))
    assert [listening(each) for each in job.processes.values()] == [[], []]


def test_on_one_host_it_opens_no_port():
    with jobs.job("shm", 2) as job:
        job.start(0, [TEST_RANK, 0, 1])
        tasks = Path(f"/proc/{job.processes[0].pid}/task")
        job.wait_until(lambda: "ht-hub\n" in [each.read_text() for each in tasks.glob("*/comm")])
        assert listening(job.processes[0]) == []


def test_strays_and_garble_are_shrugged_off(job, port):
    open_door(job)
    draw = random.Random(0)
    for garble in (
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        struct.pack("<Q", 2**63 | HELLO),
        message(HELLO, PROTOCOL, bytes(9000)),
        message(HELLO, PROTOCOL, 2**64 - 1),
        message(HELLO),
        message(CALL, PROTOCOL, TOKEN.encode(), 1, 2, b"host", b""),
        hello(rank=2**40),
        message(HELLO, PROTOCOL, TOKEN.encode(), 1, 2),
        *(draw.randbytes(100_000) for _ in range(5)),
    ):
        assert answer_to(port, garble) == b""
    for token in ("", TOKEN[:-1], TOKEN + "x", TOKEN.upper()):
        answer = answer_to(port, hello(token))
        assert b"another token" in answer and TOKEN.encode() not in answer
    assert b"another version" in answer_to(port, hello(protocol=PROTOCOL + 1))

    with ExitStack() as silent:
        for _ in range(200):
            stray = silent.enter_context(socket.create_connection(("127.0.0.1", port)))
            stray.sendall(hello()[: draw.randrange(30)])
        job.start(1, [TEST_RANK, 0, 5])
        job.passes()
    assert [set(events(job, rank)) for rank in (0, 1)] == [{"joined", "left"}] * 2


def test_a_rank_with_another_token_is_told_so_and_the_job_goes_on(job):
    open_door(job)
    job.start(1, [TEST_RANK, 0, 5], HALOTILE_TOKEN="another job's")
    job.wait([1])
    assert "rank 0 has another token" in events(job, 1)["refused"][1]
    job.start(1, [TEST_RANK, 0, 5])
    assert set(events(job.passes(), 0)) == {"joined", "left"}


@pytest.mark.parametrize("garble", [message(CALL, b"", 2**62), message(99), b"\xff" * 8])
def test_garble_from_an_admitted_rank_names_it(port, garble):
    variables = {"HALOTILE_ADDRESS": f"127.0.0.1:{port}", "HALOTILE_TOKEN": TOKEN}
    with jobs.job("shm", 3, variables) as job:
        open_door(job)
        assert answer_to(port, hello(size=3) + garble)[0] == ADMITTED
        job.wait()
        assert "rank 1 of 3 sent a garbled control message" in events(job, 0)["refused"][1]


def test_another_program_on_the_port_is_a_clear_error_on_each_rank(job, port):
    with socket.create_server(("127.0.0.1", port)) as other:
        job.start(0, [TEST_RANK, 0, 1])
        job.start(1, [TEST_RANK, 0, 1], HALOTILE_JOIN_SECONDS=1)
        other.settimeout(30)
        with other.accept()[0] as caller:
            caller.sendall(b"SSH-2.0-made-up\r\n")
            job.wait()
    assert "or another program, is already using" in events(job, 0)["refused"][1]
    assert "something else answers there" in events(job, 1)["refused"][1]
