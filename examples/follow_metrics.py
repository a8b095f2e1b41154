"""Follows a run's logs into TensorBoard, until Ctrl-C.

python examples/follow_metrics.py run &
tensorboard --logdir run/tensorboard
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter


def new_lines(path: Path, seen: dict[Path, bytes]) -> Iterator[dict[str, Any]]:
    """A resumed run drops the lines of the steps that it takes again, so the file may shrink."""
    content = path.read_bytes() if path.exists() else b""
    content = content[: content.rfind(b"\n") + 1]  # the last line may be half written
    before, seen[path] = seen.get(path, b""), content
    for line in content.removeprefix(before).splitlines():
        yield json.loads(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the run's folder")
    parser.add_argument("--once", action="store_true", help="stop at the end of the logs")
    arguments = parser.parse_args()
    out: Path = arguments.out
    if not out.is_dir():
        raise SystemExit(f"{out} does not exist; start the run first")
    seen: dict[Path, bytes] = {}
    with SummaryWriter(out / "tensorboard", purge_step=0) as board, suppress(KeyboardInterrupt):
        while True:
            for line in new_lines(out / "metrics.jsonl", seen):
                for name, value in line.items():
                    if name != "step" and value is not None:
                        board.add_scalar(name, value, line["step"])
            for line in new_lines(out / "evaluation.jsonl", seen):
                if "loss" in line:
                    board.add_scalar("held_out_loss", line["loss"], line["step"])
                for grid in line.get("grids", []):
                    with suppress(FileNotFoundError), Image.open(out / grid["file"]) as file:
                        pixels = np.array(file.convert("RGB"))
                        board.add_image(
                            f"guidance {grid['guidance']}", pixels, line["step"], dataformats="HWC"
                        )
            board.flush()
            if arguments.once:
                break
            time.sleep(5)


if __name__ == "__main__":
    main()
