"""Deal rows out to weighted sources, exactly and with no state."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from math import gcd, lcm


class Mix:
    """Halves the sources again and again, and gives each half its rounded share of the rows so far.

    So after any number of rows, a source is within half a row per halving of its exact share.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = lcm(*(weight.denominator for weight in exact))
        whole = [int(weight * scale) for weight in exact]
        self.weights = [weight // gcd(*whole) for weight in whole]
        self._sums = [0, *accumulate(self.weights)]

    def locate(self, row: int) -> tuple[int, int]:
        """The source that a row comes from, and how many earlier rows came from it."""
        low, high = 0, len(self.weights)
        while high - low > 1:
            before = self._first_half(row, low, high)
            if self._first_half(row + 1, low, high) > before:
                high, row = (low + high) // 2, before
            else:
                low, row = (low + high) // 2, row - before
        return low, row

    def count(self, source: int, rows: int) -> int:
        """How many of the first `rows` rows come from a source."""
        low, high = 0, len(self.weights)
        while high - low > 1 and rows:
            first, middle = self._first_half(rows, low, high), (low + high) // 2
            low, high, rows = (low, middle, first) if source < middle else (middle, high, rows - first)
        return rows

    def _first_half(self, rows: int, low: int, high: int) -> int:
        half, total = self._sums[(low + high) // 2] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * rows * half + total) // (2 * total)
