"""Measures the processor time that the control channel's threads take, over TCP on one host. Run as
a module, this is a job of that many ranks."""

import json
import os
import socket
import sys
import time
from pathlib import Path

from bench.processes import output_of, with_package
from bench.tables import print_header, print_row

RANKS = (2, 4, 8, 16, 32, 64)
PACE, PACED_SECONDS = 100, 3  # calls a second, as in training
MANY_CALLS = 100_000  # by all ranks together


def thread_seconds(name: str) -> float:
    return sum(
        int((task / "schedstat").read_text().split()[0]) / 1e9
        for task in Path("/proc/self/task").iterdir()
        if (task / "comm").read_text() == f"{name}\n"
    )


def be_rank(rank: int, size: int, address: str) -> list[float]:
    from halotile import Stream
    from halotile._abi import check, library
    from halotile._membership import Job

    job = Job(rank=rank, size=size, address=address, token="benchmark")
    group, stream = job.handle(job.everyone), Stream(threads=1, immediate=1)

    def cost_of(calls: int, interval: float) -> list[float]:
        """Seconds a call: in all, and on the hub's thread and this rank's."""
        check(library.ht_barrier(group, stream.handle))
        before = [time.monotonic(), thread_seconds("ht-hub"), thread_seconds("ht-control")]
        for call in range(calls):
            check(library.ht_barrier(group, stream.handle))
            if interval:
                time.sleep(max(0, before[0] + (call + 1) * interval - time.monotonic()))
        took = time.monotonic()
        time.sleep(0.2)  # for the last reports
        after = [took, thread_seconds("ht-hub"), thread_seconds("ht-control")]
        return [(end - start) / calls for start, end in zip(before, after, strict=True)]

    costs = cost_of(MANY_CALLS // size, 0) + cost_of(PACE * PACED_SECONDS, 1 / PACE)
    stream.sync()
    job.leave()
    return costs


def be_job(size: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for rank in range(1, size):
        if os.fork() == 0:
            be_rank(rank, size, address)
            os._exit(0)
    print(json.dumps(be_rank(0, size, address)))


def measure(build: Path) -> None:
    print_header(
        "Ranks",
        "A barrier, µs",
        "Hub, µs a call",
        "A rank's thread, µs a call",
        f"Hub at {PACE} calls/s, % of a core",
        "A rank's thread, %",
    )
    for size in RANKS:
        said = output_of([sys.executable, "-m", "bench.control", str(size)], with_package(build))
        *flat_out, interval, hub, own = json.loads(said)
        shares = (f"{100 * each / interval:.2f}" for each in (hub, own))
        print_row(size, *(f"{1e6 * each:.1f}" for each in flat_out), *shares)


if __name__ == "__main__":
    be_job(int(sys.argv[1]))
