"""Runs the halotile program as a user would, on a tiny model and made-up pictures."""

import gzip
import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("HALOTILE_BUILD", "build")
PROGRAM = BUILD / "bin" / "halotile"
DEMO = ROOT / "examples" / "fashion.yaml"
WEIGHTS = "model/unet/diffusion_pytorch_model.safetensors"
MEASURED = [
    "images_per_second",
    "memory_mib",
    "seconds_left",
    "data_wait_seconds",
    "rank_wait_seconds",
]
PATIENCE = 120  # seconds; only a hang takes this long
DRIVERS = ("/dev/nvidiactl", "/usr/lib/wsl/lib/nvidia-smi")
# The kit is rehearsed with the simulator in a GPU's place.
HAS_GPU = "GPUSIM_ARCH" in os.environ or any(map(os.path.exists, DRIVERS))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]

TINY_MODEL = {
    "sample_size": 8,
    "in_channels": 1,
    "out_channels": 1,
    "block_out_channels": [16, 24],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 12,
    "num_class_embeds": 4,
}
# Five microbatches, the last one short, so that no rank count divides them; and 23 pictures, so
# that the run crosses epochs.
TINY_RUN = {
    "device": "cpu",
    "steps": 8,
    "batch": 9,
    "microbatch": 2,
    "lr": 0.002,
    "warmup_steps": 2,
    "lr_schedule": "cosine",
    "label_dropout": 0.2,
    "save_every": 2,
    "sample_rows": 2,
    "sample_steps": 3,
}


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_pictures(folder, count=23, shape=(8, 8), classes=3):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for split, size in (("train", count), ("t10k", 7)):
        arrays = {
            "images-idx3": random.integers(0, 256, (size, *shape)),
            "labels-idx1": np.arange(size) % classes,
        }
        for kind, array in arrays.items():
            (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(idx_bytes(array)))
    return folder


def output_of(*command, cwd=None, timeout=PATIENCE, **variables):
    """Of a command that must succeed."""
    done = subprocess.run(
        [*map(str, command)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(*arguments, path=ROOT / "bindings/python", **options):
    settings = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        **{"env": settings} | options,
        capture_output=True,
        text=True,
        check=False,
    )


def halotile(*arguments, status=0, env=None, timeout=PATIENCE, under=(), **options):
    """Returns what the program said. `under` is a command to run it with."""
    done = subprocess.run(
        [*map(str, [*under, PROGRAM, *arguments])],
        capture_output=True,
        errors="replace",
        timeout=timeout,
        env=os.environ | (env or {}),
        **options,
    )
    assert done.returncode == status, done.stderr
    assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr, done.stderr
    return done.stderr + done.stdout


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.001)


def ranks_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
    return [int(pid) for pid in children.split()]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True


class Workspace:
    """A config file and its output folder."""

    def __init__(self, folder, data):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.out = folder / "out"
        self.config = folder / "config.yaml"
        self.settings = {"model": TINY_MODEL, "data": str(data), "out": str(self.out), **TINY_RUN}
        self.configure()
        self.started = []
        self.said = ""
        self.under = ()

    def configure(self, **settings):
        self.settings |= settings
        self.config.write_text(yaml.safe_dump(self.settings))

    def arguments(self, keys):
        return ["train", self.config, *(f"{key}={value}" for key, value in keys.items())]

    def train(self, status=0, env=None, timeout=PATIENCE, **keys):
        self.said = halotile(
            *self.arguments(keys), status=status, env=env, timeout=timeout, under=self.under
        )
        return self

    def refusal(self, **keys):
        """The message of a run that must end before its first step."""
        before = self.metrics()
        self.train(status=1, **keys)
        assert self.metrics() == before
        return self.said

    def start(self, past_step, **keys):
        """Returns the running program, in a process group of its own, once it has made a step."""
        process = subprocess.Popen(
            [PROGRAM, *self.arguments(keys)],
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        wait_until(lambda: process.poll() is not None or self.lines_logged() >= past_step)
        assert process.poll() is None, process.stderr.read()
        return process

    def kill_stragglers(self):
        for process in self.started:
            process.kill()
            process.wait()
            process.stderr.close()

    def lines_logged(self):
        path = self.out / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def log(self, name):
        text = (self.out / name).read_text() if (self.out / name).is_file() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def metrics(self):
        return self.log("metrics.jsonl")

    def evaluations(self):
        return self.log("evaluation.jsonl")

    def checkpoint(self, step):
        return self.out / "checkpoints" / f"step-{step:06}"

    def checkpoint_names(self):
        return sorted(path.name for path in (self.out / "checkpoints").iterdir())

    def results(self):
        """Everything that promises to be the same however the run was shared out or broken up."""
        metrics = [line | dict.fromkeys(MEASURED) for line in self.metrics()]
        files = [
            self.out / WEIGHTS,
            self.out / "loss.svg",
            *(self.out / "samples").glob("*.png"),
            *self.checkpoint(metrics[-1]["step"]).iterdir(),
        ]
        return {"metrics": metrics, "evaluation": self.evaluations()[-1]} | {
            path.name: path.read_bytes() for path in files
        }
