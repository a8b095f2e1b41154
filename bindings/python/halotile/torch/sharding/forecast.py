"""Guesses the next unit from the last pass that began with the same one. A wrong guess costs a
transfer, and never a result."""


class Forecast:
    def __init__(self) -> None:
        self._passes: dict[tuple[bool, int], list[int]] = {}
        self._seen: list[int] = []
        self._expected: list[int] = []
        self._position = 0

    def after(self, unit: int, in_backward: bool) -> int | None:
        if not self._seen:
            self._expected, self._position = self._passes.get((in_backward, unit), []), 0
            self._passes[in_backward, unit] = self._seen
        self._seen.append(unit)
        try:
            self._position = self._expected.index(unit, self._position) + 1
            return self._expected[self._position]
        except (ValueError, IndexError):
            return None

    def end_pass(self) -> None:
        self._seen = []
