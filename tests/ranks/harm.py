"""Does one kind of harm to a job of test_rank, and checks how every rank takes it."""

import signal
import time

import jobs
from support import BUILD

TEST_RANK = BUILD / "bin" / "test_rank"
FAILED, MISMATCH, TIMEOUT = 4, 5, 6
FOREVER = 10**9
# For limits that are waited out. A loaded machine must not starve a healthy rank for this long.
LIMIT = 1.5
LIMITS = {
    "stop": {"HALOTILE_HEARTBEAT_SECONDS": LIMIT},
    "partition": {"HALOTILE_HEARTBEAT_SECONDS": LIMIT},
    "idle": {"HALOTILE_LATE_SECONDS": LIMIT, "HALOTILE_WARNING_SECONDS": LIMIT / 3},
}
MISMATCHES = {
    "count": ("all_reduce (sum) of 4096 fp32", "of 4094 fp32"),
    "dtype": ("all_reduce (sum) of 4096 fp16", "of 4096 bf16"),
    "op": ("all_gather of 4096 fp32", "all_reduce (sum)"),
    "reduction": ("all_reduce (max)", "all_reduce (sum)"),
}
BLAMES = {
    "kill": (FAILED, "died"),
    "kill_with_child": (FAILED, "died"),
    "exit": (FAILED, "died"),
    "leave": (FAILED, "left the group"),
    "abort": (FAILED, "gave up: the disk is full"),
    "stop": (FAILED, "is frozen or unreachable"),
    "partition": (FAILED, "is frozen or unreachable"),
    "idle": (TIMEOUT, "is alive but late"),
}
NEVER_TELL = ("kill", "kill_with_child", "exit", "leave")


def events(job, rank):
    """The time and the text of each kind of event, at its first."""
    found = {}
    for line in job.said(rank).splitlines():
        kind, _, rest = line.partition(" ")
        when, _, text = rest.partition(" ")
        if when.replace(".", "").isdigit() and "share fewer GPUs" not in text:
            found.setdefault(kind, (float(when), text))
    return found


def expected(fault, victim, rank, size):
    if fault in MISMATCHES:
        odd, usual = MISMATCHES[fault]
        return MISMATCH, [f"rank {victim} called {odd}", usual]
    status, blame = BLAMES[fault]
    if fault == "partition" and rank == victim:  # it can only tell that it is alone
        return status, ["frozen or unreachable"]
    return status, [f"rank {victim} of {size} {blame}"]


def harm(transport, fault, victim, size=3, seed=0, call=3, microseconds=300):
    """Returns the longest that a rank took to hear of it, in seconds."""
    command = [TEST_RANK, seed, FOREVER]
    if fault != "partition":
        command += [fault, victim, call, microseconds]
    others = [rank for rank in range(size) if rank != victim]
    with jobs.job(transport, size, LIMITS.get(fault, {})) as job:
        job.start_all(command)
        if fault == "partition":
            job.wait_until(lambda: all("joined" in events(job, rank) for rank in range(size)))
            time.sleep(microseconds / 1e6)
            began = time.monotonic()
            job.network.cut_off(victim)
        assert job.wait(others) == [0] * len(others), job.report()
        # It must learn of its own fault, and not blame the others for leaving.
        job.processes[victim].send_signal(signal.SIGCONT)
        assert job.wait([victim]) == [-9 if fault.startswith("kill") else 0], job.report()

        seen = [events(job, rank) for rank in range(size)]
        if fault != "partition":
            began = seen[victim]["fault"][0]
        assert not any("wrong" in each for each in seen), job.report()
        assert "refused" not in seen[victim], job.report()
        for rank in others if fault in NEVER_TELL else range(size):
            status, phrases = expected(fault, victim, rank, size)
            if "refused" in seen[rank]:  # only a rank that the fault found still joining
                _, text = seen[rank]["told"] = seen[rank]["refused"]
                assert text.startswith(f"status {status}: ht_group_create"), job.report()
                assert all(phrase in text for phrase in phrases), job.report()
                continue
            when, text = seen[rank]["failed"]
            assert text.startswith(f"{status} "), job.report()
            assert all(phrase in text for phrase in phrases), job.report()
            assert "told" in seen[rank] and seen[rank]["left"][0] - when < 5, job.report()
            if fault == "idle" and rank != victim:
                assert any("warned" in each for each in seen), job.report()
        if fault in MISMATCHES and transport.startswith("nccl"):
            assert any("poisoned" in each for each in seen), job.report()
        delay = max(seen[rank]["told"][0] for rank in others) - began
        assert delay < 2 + (LIMIT if fault in LIMITS else 0), job.report()
        return delay
