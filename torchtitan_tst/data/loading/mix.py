"""Deal sequences out to weighted sources, exactly and with no state."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from math import gcd, lcm


class Mix:
    """Halves the sources again and again, and gives each half its rounded share of the sequences so far.

    So after any number of sequences, a source is within half a sequence per halving of its exact share.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = lcm(*(weight.denominator for weight in exact))
        whole = [int(weight * scale) for weight in exact]
        self.weights = [weight // gcd(*whole) for weight in whole]
        self._sums = [0, *accumulate(self.weights)]

    def locate(self, sequence: int) -> tuple[int, int]:
        """The source that a sequence comes from, and how many earlier sequences came from it."""
        low, high = 0, len(self.weights)
        while high - low > 1:
            before = self._first_half(sequence, low, high)
            if self._first_half(sequence + 1, low, high) > before:
                high, sequence = (low + high) // 2, before
            else:
                low, sequence = (low + high) // 2, sequence - before
        return low, sequence

    def count(self, source: int, sequences: int) -> int:
        """How many of the first `sequences` sequences come from a source."""
        low, high = 0, len(self.weights)
        while high - low > 1 and sequences:
            first, middle = self._first_half(sequences, low, high), (low + high) // 2
            low, high, sequences = (
                (low, middle, first) if source < middle else (middle, high, sequences - first)
            )
        return sequences

    def _first_half(self, sequences: int, low: int, high: int) -> int:
        half, total = self._sums[(low + high) // 2] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * sequences * half + total) // (2 * total)
