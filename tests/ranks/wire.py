"""Speaks the control channel's protocol to a job of the tests' own, on the loopback."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from harm import TEST_RANK

PROTOCOL = 0x68616C6F74696C03
HELLO, ADMITTED, CALL = 1, 2, 6
TOKEN = "the job's own"


def message(topic, *fields):
    body = b"".join(
        struct.pack("<Q", len(each)) + each if isinstance(each, bytes) else struct.pack("<Q", each)
        for each in fields
    )
    return struct.pack("<Q", len(body) << 8 | topic) + body


def hello(token=TOKEN, protocol=PROTOCOL, rank=1, size=2):
    return message(HELLO, protocol, token.encode(), rank, size, b"host", b"")


def listening(process):
    """Its TCP listeners, as (address, port)."""
    held = set()
    for each in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            held.add(os.readlink(each))
    tables = [Path(f"/proc/{process.pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [
        line.split() for each in tables if each.exists() for line in each.read_text().splitlines()
    ]
    places = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]
    return [(".".join(map(str, bytes.fromhex(host)[::-1])), int(port, 16)) for host, port in places]


def open_door(job, calls=5):
    job.start(0, [TEST_RANK, 0, calls])
    job.wait_until(lambda: listening(job.processes[0]))


def answer_to(port, data):
    with (
        socket.create_connection(("127.0.0.1", port), timeout=30) as stray,
        suppress(ConnectionError),
    ):
        stray.sendall(data)
        return stray.makefile("rb").read()
    return b""
