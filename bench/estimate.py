"""An H100's time on paper: the launches that a dry run of the simulator sees, at measured rates."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from bench import h100_rates, sd2
from bench.made_up_data import make_cache, write_pictures
from bench.processes import output_of, with_package
from bench.tables import print_header, print_row

Line = dict[str, Any]

# Copies and memsets come with their bytes, and the rest are too small to count.
UNDESCRIBED = "^copy$|^memset$|draw|embed|mse_loss|take_root"
TITLES = {
    "conv.*sm90": "Convolution, Hopper's kernels",
    "conv.*": "Convolution, 1x1 or of few channels",
    "attention.*": "Attention",
    "cublaslt": "Linear layers",
    "group_norm": "GroupNorm",
    "layer_norm": "LayerNorm",
    "glu": "GEGLU",
    "sums": "Sums",
    "optimizer": "Gradient norm and AdamW",
    "elementwise|scattered|copy|memset": "Copies, additions and zeroing",
    ".*": "Others",
}


@dataclass
class Work:
    """The launches in one of the library's "work:" ranges, or one that is in none."""

    kind: str
    bytes: int
    multiply_adds: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    lines: list[Line] = field(default_factory=list)

    def seconds(self, steady: bool) -> float:
        moving = self.bytes / h100_rates.SLOWER_BYTES.get(self.kind, h100_rates.BYTES_A_SECOND)
        multiplying = 0.0
        if self.multiply_adds > 0:
            multiplying = self.multiply_adds * h100_rates.pace(self.kind, self.sizes, steady)
        return len(self.lines) * h100_rates.LAUNCH_SECONDS + max(moving, multiplying)


def works_of(timeline: Iterable[Line]) -> list[Work]:
    """Transfers from the host are left out: they run beside the kernels."""
    found: dict[object, Work] = {}
    for index, line in enumerate(timeline):
        notes = [each for each in line["ranges"] if each["name"].startswith("work: ")]
        if line["what"] == "transfer":
            continue
        if not notes or line["bytes"] > 0:
            if not re.search(UNDESCRIBED, line["what"]):
                raise ValueError(f"{line['what']} says nothing of its work; give it a Work")
            moved = line["bytes"] * (2 if line["what"] == "copy" else 1)
            found[index] = Work(line["what"], moved, lines=[line])
            continue
        _, kind, *pairs = notes[-1]["name"].split()
        sizes = {name: int(size) for name, size in (pair.split("=") for pair in pairs)}
        work = Work(kind, sizes.pop("bytes"), sizes.pop("multiply_adds"), sizes)
        found.setdefault(("range", notes[-1]["number"]), work).lines.append(line)
    return list(found.values())


def read_timeline(path: Path) -> list[Line]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def dry_run(build: Path, timeline: Path) -> list[str]:
    return [str(build / "bin/gpusim"), "--arch=sm_90a", "--dry", f"--timeline={timeline}"]


def sd2_step(build: Path, scratch: Path) -> list[Work]:
    """The third, since the first warms up and the second records the graph."""
    pictures = write_pictures(scratch / "pictures", 2, 512)
    config = yaml.safe_load(sd2.RECIPE.read_text())
    config["model"]["sample_size"] = 64
    config |= {"data": str(make_cache(build, pictures, 512, (sd2.TOKENS, 1024)))}
    config |= {"out": str(scratch / "out"), "device": "cuda", "batch": 16, "microbatch": 16}
    config |= {"ema_decay": 0, "save_every": 0, "sample_rows": 0}
    (scratch / "config.yaml").write_text(yaml.safe_dump(config))
    command = [build / "bin/halotile", "train", scratch / "config.yaml"]
    sd2.follow([*dry_run(build, scratch / "sd2"), *command], scratch / "out/metrics.jsonl", {})
    lines = read_timeline(scratch / "sd2")
    updates = [any(each["name"] == "ht_adamw_step" for each in line["ranges"]) for line in lines]
    ends = [at for at in range(1, len(lines)) if updates[at - 1] and not updates[at]]
    return works_of(lines[ends[1] : ends[2]])


def kl_decode(build: Path, scratch: Path) -> list[Work]:
    decode = [sys.executable, "-m", "bench.dry_decode", "kl_vae", "[1,4,128,128]", "0", "0"]
    output_of([*dry_run(build, scratch / "kl"), *decode], with_package(build))
    return works_of(read_timeline(scratch / "kl"))


def milliseconds(works: list[Work], steady: bool) -> float:
    return 1000 * sum(work.seconds(steady) for work in works)


def print_estimate(title: str, works: list[Work]) -> None:
    by_title = defaultdict(list)
    for work in works:
        by_title[next(TITLES[each] for each in TITLES if re.fullmatch(each, work.kind))].append(
            work
        )
    print_header(
        title, "Launches", "GB", "Tera multiply-adds", "Estimate, ms", "Under the power limit, ms"
    )
    rows = {each: by_title[each] for each in TITLES.values() if each in by_title}
    for name, some in (rows | {"All": works}).items():
        print_row(
            name,
            sum(len(work.lines) for work in some),
            f"{sum(work.bytes for work in some) / 1e9:.1f}",
            f"{sum(work.multiply_adds for work in some) / 1e12:.2f}",
            *(f"{milliseconds(some, steady):.1f}" for steady in (False, True)),
        )


def print_all(build: Path, scratch: Path) -> None:
    print_estimate("SD2 step, 16 x 64 x 64", sd2_step(build, scratch))
    print_estimate("KL decode, 1024 x 1024", kl_decode(build, scratch))
