"""Hosts on one machine: network namespaces, joined by a bridge in one more."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache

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
        with _network(0):
            return None
    except subprocess.CalledProcessError as error:
        return f"this machine makes no network namespace or bridge: {error.stderr.decode()}"


class Network:
    def __init__(self, count):
        self.switch = f"halotile-{os.getpid()}-{id(self)}"
        self.hosts = [f"{self.switch}-{index}" for index in range(count)]

    def address(self, host):
        return f"192.0.2.{host + 1}"

    def on(self, host):
        """What to put before a command."""
        return ["ip", "netns", "exec", self.hosts[host]]

    def cut_off(self, host):
        """Its packets vanish, and nobody is told."""
        ip("-n", self.switch, "link", "set", f"port{host}", "nomaster")

    def reconnect(self, host):
        ip("-n", self.switch, "link", "set", f"port{host}", "master", "bridge", "up")


@contextmanager
def _network(count):
    made = Network(count)
    try:
        ip("netns", "add", made.switch)
        ip("-n", made.switch, "link", "add", "name", "bridge", "up", "type", "bridge")
        for index, host in enumerate(made.hosts):
            ip("netns", "add", host)
            ends = ("name", f"port{index}", "type", "veth", "peer", "name", "eth0", "netns", host)
            ip("-n", made.switch, "link", "add", *ends)
            made.reconnect(index)
            ip("-n", host, "address", "add", f"{made.address(index)}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", host, "link", "set", link, "up")
        yield made
    finally:
        for name in (made.switch, *made.hosts):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)


def network(count):
    if objection():
        pytest.skip(objection())
    return _network(count)
