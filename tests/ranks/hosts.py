"""Hosts on one machine: network namespaces, with a cable between each two."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache
from itertools import combinations, permutations

import pytest


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@cache
def objection():
    if os.geteuid() != 0:
        return "hosts are network namespaces, which need root"
    if shutil.which("ip") is None:
        return "hosts need iproute2"
    try:
        with _network(2):
            return None
    except subprocess.CalledProcessError as error:
        return f"this machine makes no network namespace or veth: {error.stderr.decode()}"


class Network:
    def __init__(self, count):
        self.hosts = [f"halotile-{os.getpid()}-{id(self)}-{index}" for index in range(count)]

    def address(self, host):
        return f"198.51.100.{host + 1}"

    def on(self, host):
        """What to put before a command, which then has mounts of its own too."""
        return ["ip", "netns", "exec", self.hosts[host]]

    def teach(self, host, names, folder):
        """What to put before a command, so that it takes `names` as its /etc/hosts."""
        (folder / f"hosts{host}").write_text(names)
        return ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', folder / f"hosts{host}"]

    def cut_off(self, host):
        """Packets to it and from it go to a card that does not exist, and nobody is told."""
        for near, far in permutations(range(len(self.hosts)), 2):
            if host in (near, far):
                entry = (self.address(far), "lladdr", "02:00:00:00:00:01", "dev", f"to{far}")
                ip("-n", self.hosts[near], "neighbour", "replace", *entry)


@contextmanager
def _network(count):
    made = Network(count)
    names = made.hosts
    try:
        for name in names:
            ip("netns", "add", name)
            ip("-n", name, "link", "set", "lo", "up")
        if count == 1:  # it has no cable to hold its address
            ip("-n", names[0], "address", "add", made.address(0), "dev", "lo")
        for near, far in combinations(range(count), 2):
            other_end = ("peer", "name", f"to{near}", "netns", names[far])
            ip("-n", names[near], "link", "add", f"to{far}", "type", "veth", *other_end)
        for near, far in permutations(range(count), 2):
            ends = (made.address(near), "peer", made.address(far))
            ip("-n", names[near], "address", "add", *ends, "dev", f"to{far}")
            ip("-n", names[near], "link", "set", f"to{far}", "up")
        yield made
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)


def enter(host):
    """Moves this thread, and those that it starts, to one of a network's hosts."""
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def network(count):
    if objection():
        pytest.skip(objection())
    return _network(count)
