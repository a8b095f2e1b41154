"""How the trainer's start-up grows with the data."""

import json
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import yaml

from bench.made_up_data import make_cache, write_pictures
from bench.processes import output_of
from bench.tables import print_header, print_row


def measure(build: Path, scratch: Path) -> None:
    """A whole run of one step, with a model so small that only the data counts."""
    model: dict[str, Any] = {"block_out_channels": [8], "norm_num_groups": 2, "layers_per_block": 1}
    model |= {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "sample_size": 8,
    }
    print_header(
        "Start-up, pictures", "JPEGs of 256 pixels, s", "Peak MiB", "Their cache, s", "Peak MiB"
    )
    for count in (200, 2000, 20000):
        pictures = write_pictures(scratch / str(count) / "pictures", count, 256)
        cache, cells = make_cache(build, pictures, 16, (2, 8)), []
        for data, more in ((pictures, {}), (cache, {"cross_attention_dim": 8})):
            config: dict[str, Any] = {
                "model": model | more,
                "data": str(data),
                "out": str(out := scratch / "out"),
            }
            config |= {"steps": 1, "batch": 1, "sample_rows": 0, "device": "cpu"}
            (scratch / "config.yaml").write_text(yaml.safe_dump(config))
            seconds = []
            for _ in range(3):
                shutil.rmtree(out, ignore_errors=True)
                start = time.perf_counter()
                output_of([str(build / "bin/halotile"), "train", str(scratch / "config.yaml")])
                seconds.append(time.perf_counter() - start)
            peak = json.loads((out / "metrics.jsonl").read_text())["memory_mib"]
            cells += [f"{statistics.median(seconds):.2f}", f"{peak:.0f}"]
        print_row(f"{count:,}", *cells)
