"""Amounts of memory, as users write them."""

import re

from halotile._abi import InvalidArgument


def parse_size(name: str, size: int | str) -> int:
    """A GB is a GiB, as on the box of a card."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", str(size), re.IGNORECASE)
    if found is None:
        raise InvalidArgument(f"{name} is {size!r}, but must be bytes, or a size such as '24GB'")
    return int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))
