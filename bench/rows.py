"""The rows of the shapes files, and the least work that each needs."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
CPU_SHAPES = Path(__file__).resolve().with_name("shapes.json")
GPU_SHAPES = CPU_SHAPES.with_name("gpu_shapes.json")
MODES = {"forward": "Forward", "training": "Forward and backward"}

TOKEN_BYTES = {"layer_norm": (4, 10), "geglu": (6, 16)}  # forward, and with backward


def title(row: Row) -> str:
    return str(row["name"]) if row["op"] == "small" else f"{row['op']} {row['name']}"


def chosen(shapes: Path, mode: str, pattern: str) -> Iterator[tuple[int, Row]]:
    for index, row in enumerate(json.loads(shapes.read_text())):
        if re.search(pattern, title(row)) and (mode == "forward" or row["op"] != "small"):
            yield index, row


def least_bytes(row: Row, mode: str) -> int | None:
    """In bf16, for the rows that memory bounds. GroupNorm must read its inputs twice."""
    if row["op"] in TOKEN_BYTES:
        each = TOKEN_BYTES[row["op"]][mode == "training"]
        return int(row["batch"] * row["rows"] * row["channels"] * each)
    if row["op"] == "small":
        channels, each = row["channels"], row["bytes_each"]
    elif row["op"] == "group_norm":
        channels, each = row["channels"], 6 if mode == "forward" else 16
    elif row["op"] == "conv" and row["groups"] == row["inputs"]:
        channels, each = row["inputs"], 4 if mode == "forward" else 12
    else:
        return None
    return int(row["batch"] * row["side"] ** 2 * channels * each)


def shrunk(row: Row, most: dict[str, int]) -> Row:
    return row | {key: min(row[key], limit) for key, limit in most.items() if key in row}
