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


def work_on_cpu(row: Row, mode: str) -> tuple[float, float]:
    """Multiply-adds by the plain formula, and the least bytes in fp32."""
    backward = mode == "training"
    products = 0.0
    if row["op"] == "attention":
        products = row["heads"] * row["queries"] * row["keys"] * row["dim"] * (2 + 5 * backward)
    elif row["op"] == "linear":
        products = row["rows"] * row["inputs"] * row["outputs"] * (1 + 2 * backward)
    elif row["op"] == "conv3d":
        pixels = row["frames"] * row["height"] * row["side"]
        products = pixels * 27 * row["channels"] ** 2 * (1 + 2 * backward)
    elif row["op"] == "conv":
        side = (row["side"] << row.get("upsample", 0)) // row["stride"]
        weights = row["kernel"] ** 2 * row["inputs"] // row["groups"] * row["outputs"]
        elements = row["batch"] * (row["side"] ** 2 * row["inputs"] + side**2 * row["outputs"])
        return row["batch"] * side**2 * weights * (1 + 2 * backward), 4 * elements * (
            1 + 2 * backward
        )
    elif row["op"] == "linear_attention":
        return 0, 4 * row["batch"] * row["heads"] * row["queries"] * row["dim"] * (4 + 7 * backward)
    return products, 2 * (least_bytes({"batch": 1} | row, mode) or 0)


def shrunk(row: Row, most: dict[str, int]) -> Row:
    return row | {key: min(row[key], limit) for key, limit in most.items() if key in row}
