"""Prints Markdown tables, a row at a time."""

import statistics


def spread(values: list[float]) -> str:
    low, *_, high = statistics.quantiles(values, n=10, method="inclusive")
    figures = (f"{float(f'{value:.3g}'):g}" for value in (statistics.median(values), low, high))
    return "{} ({} to {})".format(*figures)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
