"""Keeps docs/performance.md current: each part's tables between its two markers, a table of the
targets, and a chart."""

import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt

from bench.tables import captured, print_header, print_row


@dataclass
class Target:
    title: str
    part: str
    rows: str  # a pattern for their first cells
    speed_up: float  # of the geometric mean
    least: float = 0  # of any row
    table: str = ""  # a pattern for its first heading


TARGETS = [
    Target("Demo training step", "step", r"halotile, 2 ranks", 2.5),
    Target("KL decode, 256 and 512 pixels", "vae", r"KL decode", 2.5, 2.5),
    Target("SD2 step, native", "sd2", r"halotile$", 1.6),
    Target("SD2 step, ht.patch", "sd2", r"ht\.patch", 1.6),
    Target("Wan decode", "vae", r"Wan decode", 2),
    Target("DC-AE decode", "vae", r"DC decode", 2),
    Target("3x3 convolution, forward", "kernels", r"conv 3x3", 1.5, 1, "Forward$"),
    Target("3x3 convolution, with backward", "kernels", r"conv 3x3", 1.5, 1, "Forward and"),
    Target("Attention, forward", "kernels", r"attention", 1.3, 1, "Forward$"),
    Target("Attention, with backward", "kernels", r"attention", 1.3, 1, "Forward and"),
    Target("GroupNorm + SiLU", "kernels", r"group_norm", 2, 2),
    Target("adaLN", "kernels", r"layer_norm", 2, 2),
    Target("Depthwise", "kernels", r"conv depthwise", 2, 2),
]


def block_of(text: str, part: str) -> re.Match[str] | None:
    return re.search(rf"(?<=<!-- bench: {part} -->\n).*?(?=<!-- end -->)", text, re.DOTALL)


def with_block(text: str, part: str, contents: str) -> str:
    block = block_of(text, part)
    return f"{text[: block.start()]}{contents.strip()}\n{text[block.end() :]}" if block else text


def speed_ups(text: str, target: Target) -> list[float]:
    block = block_of(text, target.part)
    found, column = [], None
    for line in block[0].splitlines() if block else []:
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if "Speed-up" in cells:
            column = cells.index("Speed-up") if re.match(target.table, cells[0]) else None
        elif column is not None and len(cells) > column and re.match(target.rows, cells[0]):
            found.append(float(cells[column].removesuffix("x")))
    return found


def print_targets(text: str) -> None:
    print_header("Over PyTorch eager", "Measured", "Its worst row", "Target", "Met")
    for target in TARGETS:
        if not (ratios := speed_ups(text, target)):
            print_row(target.title, "unmeasured", "", f"{target.speed_up:g}x", "no")
            continue
        mean, worst = statistics.geometric_mean(ratios), min(ratios)
        print_row(
            target.title,
            f"{mean:.2f}x",
            f"{worst:.2f}x" if len(ratios) > 1 else "",
            f"{target.speed_up:g}x" + (f", no row under {target.least:g}x" if target.least else ""),
            "yes" if mean >= target.speed_up and worst >= target.least else "**no**",
        )


def draw(text: str, picture: Path) -> None:
    measured = [(each, ratios) for each in TARGETS if (ratios := speed_ups(text, each))]
    figure, axes = plt.subplots(figsize=(8, 4.6), layout="constrained")
    places = range(len(measured))
    means = [statistics.geometric_mean(ratios) for _, ratios in measured]
    axes.barh(places, means, color="#9ecae1", label="geometric mean")
    dots = [(ratio, place) for place in places for ratio in measured[place][1]]
    axes.plot(*zip(*dots, strict=True), ".", color="#08519c", label="a row")
    goals = [each.speed_up for each, _ in measured]
    axes.plot(goals, places, "|", color="#d94801", markersize=16, mew=2, label="target")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(places, [each.title for each, _ in measured])
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast as PyTorch eager, on the same CPU cores in fp32")
    axes.legend(loc="upper right")
    figure.savefig(picture, dpi=90, metadata={"Software": None})
    plt.close(figure)


def update(page: Path, part: str, machine: str, tables: str) -> None:
    if block_of(page.read_text(), part) is None:
        print(f"\n{page} has no markers for {part}, and stays as it is")
        return
    text = with_block(page.read_text(), part, f"{machine}\n{tables}")
    with captured(echo=False) as targets:
        print_targets(text)
    page.write_text(text := with_block(text, "targets", targets.getvalue()))
    if any(target.part == part for target in TARGETS):
        draw(text, page.with_suffix(".png"))
