"""Starts the ranks of a job as a launcher would, on each transport, and sees them all end."""

import os
import secrets
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import hosts
import pytest
from simulator import GPUSIM
from support import BUILD, HAS_GPU, PATIENCE, has_ended

# "gloo" and "nccl-hosts" have a host for each rank.
TRANSPORTS = ["shm", "gloo", "nccl"]


def require(transport):
    if transport != "shm" and BUILD.name == "tsan":
        pytest.skip("ThreadSanitizer cannot see into Gloo or NCCL")
    if transport.startswith("gloo") and not (BUILD / "lib" / "libhalotile_gloo.so").exists():
        pytest.skip("this build has no Gloo")
    if transport.startswith("nccl") and not (HAS_GPU or GPUSIM.exists()):
        pytest.skip("NCCL needs a GPU, or the simulator")


class Job:
    def __init__(self, stack, transport, size, variables=(), host_of=None, simulator=()):
        """`host_of` has each rank's host. `simulator` is more options for it."""
        require(transport)
        self.stack, self.transport, self.size = stack, transport, size
        if host_of is None and transport in ("gloo", "nccl-hosts"):
            host_of = range(size)
        self.host_of = host_of
        self.network = host_of and stack.enter_context(hosts.network(max(host_of) + 1))
        self.variables = {"WORLD_SIZE": size, "HALOTILE_TOKEN": secrets.token_hex(8)}
        if self.network:
            self.variables["HALOTILE_ADDRESS"] = f"{self.network.address(host_of[0])}:29600"
        else:
            self.variables["LOCAL_WORLD_SIZE"] = size
        if transport == "gloo-loopback":
            self.variables["HALOTILE_TEST_GLOO"] = 1
        self.variables["HALOTILE_TEST_DEVICE"] = "cuda" if transport.startswith("nccl") else "cpu"
        self.variables |= dict(variables)
        on_simulator = transport.startswith("nccl") and not HAS_GPU
        self.under = [GPUSIM, "--arch=sm_86", f"--gpus={size}", *simulator] if on_simulator else []
        self.processes, self.logs = {}, {}

    def start(self, rank, command, **variables):
        before = self.network.on(self.host_of[rank]) if self.network else []
        own = self.variables | {"RANK": rank} | variables
        self.logs[rank] = self.stack.enter_context(tempfile.NamedTemporaryFile("ab"))  # noqa: SIM115
        process = self.processes[rank] = subprocess.Popen(
            [*map(str, [*before, *self.under, *command])],
            env=os.environ | {name: str(value) for name, value in own.items()},
            stdout=self.logs[rank],
            stderr=subprocess.STDOUT,
        )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)

    def start_all(self, command):
        for rank in range(self.size):
            self.start(rank, command)
        return self

    def said(self, rank):
        return Path(self.logs[rank].name).read_text(errors="replace")

    def report(self):
        return "".join(f"\n--- rank {rank}\n{self.said(rank)}" for rank in self.processes)

    def wait_until(self, condition, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"it hangs{self.report()}"
            time.sleep(0.005)

    def wait(self, ranks=None, seconds=PATIENCE):
        """Returns their exit statuses."""
        chosen = [self.processes[rank] for rank in (self.processes if ranks is None else ranks)]
        self.wait_until(lambda: all(each.poll() is not None for each in chosen), seconds)
        assert all(has_ended(each.pid) for each in chosen)
        assert "Sanitizer" not in self.report() and "gpusim:" not in self.report(), self.report()
        return [each.returncode for each in chosen]

    def passes(self, seconds=PATIENCE):
        assert not any(self.wait(seconds=seconds)), self.report()
        return self


def shared_memory():
    """All that would outlive its processes."""
    segments = Path("/proc/sysvipc/shm")
    return {
        *os.listdir("/dev/shm"),
        *(segments.read_text().splitlines() if segments.exists() else ()),
    }


@contextmanager
def job(*arguments, **options):
    before = shared_memory()
    with ExitStack() as stack:
        made = Job(stack, *arguments, **options)
        yield made
    # The real NCCL's own files are its to remove.
    assert not {each for each in shared_memory() - before if not each.startswith("nccl-")}
