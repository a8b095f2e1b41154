"""How the ranks of a torch.distributed job find each other: through its store, whatever the
init_method was."""

import itertools
import json
import os
import secrets
import socket
import time
from pathlib import Path
from typing import Any

from halotile._abi import Timeout

_rounds = itertools.count()


def _host() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot} {os.stat('/proc/self/ns/net').st_ino} {os.geteuid()}"


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return str(probe.getsockname()[1])


def _address(first_host: str, port: str) -> str:
    """Each host may have its own name for rank 0's, which may call itself localhost."""
    host = os.environ.get("MASTER_ADDR") or first_host
    host = {"localhost": "0.0.0.0", "127.0.0.1": "0.0.0.0", "::1": "::"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _missing(store: Any, keys: list[str], seconds: float) -> list[str]:
    deadline = time.monotonic() + seconds
    while not store.check(keys):
        if time.monotonic() > deadline:
            return [key for key in keys if not store.check([key])]
        time.sleep(0.01)
    return []


def find_place(store: Any, rank: int, size: int, seconds: float) -> dict[str, str]:
    """A name if all ranks are on one host, and otherwise an address; and a secret token."""
    # A store can outlive a job's restart, and a group's destruction.
    prefix = f"halotile/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_rounds)}/"
    store.set(f"{prefix}{rank}", _host())
    if rank == 0:
        keys = [f"{prefix}{each}" for each in range(size)]
        place = {"token": secrets.token_hex(16)}
        if missing := _missing(store, keys, seconds):
            ranks = " and ".join(f"rank {key.removeprefix(prefix)}" for key in missing[:8])
            place = {"error": f"{ranks} of {size} did not join within {seconds:g} s"}
        elif len({store.get(key) for key in keys}) == 1:
            place["name"] = f"torch-{secrets.token_hex(16)}"
        else:
            place |= {"host": socket.gethostname(), "port": _free_port()}
        store.set(f"{prefix}place", json.dumps(place))
    elif _missing(store, [f"{prefix}0"], seconds) or _missing(
        store, [f"{prefix}place"], seconds + 5
    ):
        raise Timeout(f"rank 0 did not open the group in the {seconds:g} s that rank {rank} waited")
    found: dict[str, str] = json.loads(store.get(f"{prefix}place"))
    if "error" in found:
        raise Timeout(found["error"])
    if "port" in found:
        usual = _address(found.pop("host"), found.pop("port"))
        found["address"] = os.environ.get("HALOTILE_ADDRESS") or usual
    return found
