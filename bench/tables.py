"""Prints Markdown tables, a row at a time."""

import io
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def captured(echo: bool) -> Iterator[io.StringIO]:
    """Keeps what is printed."""
    shown = sys.stdout

    class Copy(io.StringIO):
        def write(self, text: str) -> int:
            if echo:
                print(text, end="", file=shown, flush=True)
            return super().write(text)

    with redirect_stdout(Copy()) as copy:
        yield copy


def spread(values: list[float]) -> str:
    low, *_, high = statistics.quantiles(values, n=10, method="inclusive")
    figures = (f"{float(f'{value:.3g}'):g}" for value in (statistics.median(values), low, high))
    return "{} ({} to {})".format(*figures)


def ratio(larger: float | None, smaller: float | None) -> str:
    return "unmeasured" if larger is None or smaller is None else f"{larger / smaller:.2f}x"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
