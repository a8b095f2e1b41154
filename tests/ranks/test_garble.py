"""Control messages that are well framed but wrong, of the kinds that `make fuzz` has found."""

import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import jobs
import pytest
from harm import TEST_RANK, events
from support import BUILD, PATIENCE
from wire import CALL, TOKEN, answer_to, hello, listening, message, open_door

WELCOME, PARTY, TRADE, LEAVE, VOTE = 3, 5, 7, 10, 11
UNREADABLE = "rank 1 could not read a control message"
LEFT = "rank 0 of 3 left the group before rank 1 had set it up"


@contextmanager
def job_of_three():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"HALOTILE_ADDRESS": f"127.0.0.1:{port}", "HALOTILE_TOKEN": TOKEN}
    with jobs.job("shm", 3, variables) as job:
        yield job, port


def party_id(ranks):
    """That of comm/control/digest.hpp, for a party without a name."""
    digest = 0
    for rank in ranks:
        digest = ((digest + 1) * 0x9E3779B97F4A7C15 + rank) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            digest = (digest ^ digest >> shift) * factor % 2**64
    return digest


@pytest.mark.parametrize("order", [(CALL, VOTE), (VOTE, CALL)])
def test_a_vote_and_a_call_in_one_round_name_the_later_rank(order):
    party = party_id([1, 2])
    said = {
        CALL: message(CALL, b"", 1, party, b"barrier", 0, 0, 0),
        VOTE: message(VOTE, party, 0, b"", 1, 7),
    }
    with job_of_three() as (job, port):
        open_door(job)
        with socket.create_connection(("127.0.0.1", port), timeout=PATIENCE) as first:
            first.sendall(hello(size=3) + message(PARTY, 2, 1, 2, b"", 0) + said[order[0]])
            first.recv(1)  # its admission, which is sent once the rest has been heard
            answer_to(port, hello(rank=2, size=3) + said[order[1]])
            job.wait()
        assert "rank 2 of 3 sent a garbled control message" in events(job, 0)["refused"][1]


def relay(door, port, topic, replace):
    """Joins a rank to the hub, whose messages of one topic it replaces."""
    with (
        door.accept()[0] as rank,
        socket.create_connection(("127.0.0.1", port)) as hub,
        suppress(ConnectionError),
    ):
        held = b""
        while ready := select.select([rank, hub], [], [], PATIENCE)[0]:
            if not (data := ready[0].recv(1 << 16)):
                return
            if ready[0] is rank:
                hub.sendall(data)
                continue
            held += data
            while len(held) >= (end := 8 + int.from_bytes(held[1:8], "little")):
                whole, held = held[:end], held[end:]
                rank.sendall(replace(whole) if whole[0] == topic else whole)


def what_rank_1_says(command, topic, replace):
    with (
        ThreadPoolExecutor() as thread,
        socket.create_server(("127.0.0.1", 0)) as door,
        job_of_three() as (job, port),
    ):
        door.settimeout(PATIENCE)
        job.start(0, command)
        job.wait_until(lambda: listening(job.processes[0]))
        relayed = thread.submit(relay, door, port, topic, replace)
        job.start(1, command, HALOTILE_ADDRESS=f"127.0.0.1:{door.getsockname()[1]}")
        job.start(2, command)
        assert min(job.wait(seconds=30)) >= 0, f"a signal ended a rank{job.report()}"
        relayed.result()
        return job.said(1)


@pytest.mark.parametrize(
    ("topic", "replace", "reason"),
    [
        (WELCOME, lambda whole: message(LEAVE, 0), LEFT),
        (TRADE, lambda whole: message(LEAVE, 0), LEFT),
        (WELCOME, lambda whole: whole + whole, UNREADABLE),
        (TRADE, lambda whole: message(TRADE, 0), UNREADABLE),
    ],
    ids=["no welcome", "no trade", "two welcomes", "no texts"],
)
def test_a_rank_that_is_set_up_wrongly_says_so(topic, replace, reason):
    assert reason in what_rank_1_says([TEST_RANK, 0, 5], topic, replace)


def with_ballots(*cast):
    """The hub's answer to a vote of two ends with which of its ballots each rank cast."""

    def replace(whole):
        fields = struct.unpack(f"<{len(whole) // 8}Q", whole)[1:-3]
        return message(VOTE, *fields, len(cast), *cast)

    return replace


@pytest.mark.parametrize("cast", [(), (0,), (0, 0, 0), (0, 0, 0, 0), (0, 9)], ids=str)
def test_a_vote_needs_one_ballot_from_each_rank(cast):
    voters = [BUILD / "bin" / "comm_tests", "--gtest_filter=Agenda.S2_*"]
    assert UNREADABLE in what_rank_1_says(voters, VOTE, with_ballots(*cast))
