"""Means over seeds, and interpolation between baselines of several lengths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple

BEYOND = "beyond the range"


class Bounded(NamedTuple):
    """A value that is exact if `side` is 0, and otherwise a lower or upper bound."""

    value: float
    side: int = 0  # +1: the truth is above `value`, which is the end of the baselines' range. -1: below.


@dataclass(frozen=True)
class Estimate:
    """A quantity measured over seeds. For a comparison, `paired` says that each run met a baseline of its seed."""

    samples: Sequence[Bounded]  # one for each seed
    paired: bool = True

    @classmethod
    def of(cls, values: Sequence[float], paired: bool = True) -> "Estimate":
        """An estimate from exact values, one for each seed."""
        return cls([Bounded(value) for value in values], paired)

    @property
    def mean(self) -> float:
        """The mean over seeds, with each bound counted at its value."""
        return fmean(sample.value for sample in self.samples)

    @property
    def spread(self) -> float | None:
        """The sample standard deviation."""
        return stdev(sample.value for sample in self.samples) if len(self.samples) > 1 else None

    @property
    def sides(self) -> set[int]:
        """The kinds of bound among the samples: +1 for lower and -1 for upper. Empty if all are exact."""
        return {sample.side for sample in self.samples} - {0}

    def text(self, style: str, unit: str = "") -> str:
        """Such as `-0.031 ± 0.004 (n=3)`. Where some seeds give only bounds, their mean is a bound too."""
        notes = [f"n={len(self.samples)}", *["unpaired"] * (not self.paired), *[BEYOND] * bool(self.sides)]
        value = f"{self.mean:{style}}{unit}"
        if self.sides:
            value = "unknown" if len(self.sides) > 1 else f"{'>' if 1 in self.sides else '<'} {value}"
        elif self.spread is not None:
            value += f" ± {self.spread:{style.lstrip('+')}}"
        return f"{value} ({', '.join(notes)})"


class BaselineCurve:
    """Final loss against cost, through baselines whose learning rate has decayed. It never extrapolates.

    Loss is convex in the logarithm of cost, so a straight line between two baselines lies above the truth,
    and flatters whatever is compared with it. Each stretch follows `E + A * cost**-alpha` instead, with the
    exponent that also fits a third, neighbouring baseline.
    """

    def __init__(self, rungs: Sequence[tuple[float, float]]) -> None:
        self.rungs = sorted(dict(rungs).items())  # (cost, loss)

    def loss_at(self, cost: float) -> Bounded:
        """The loss of a baseline that spends `cost`. Outside their range, the nearest baseline's loss as a bound."""
        for rung_cost, loss in self.rungs:
            if math.isclose(cost, rung_cost):
                return Bounded(loss)
        for index, ((low, first), (high, second)) in enumerate(pairwise(self.rungs)):
            if low < cost < high:
                return Bounded(first + (second - first) * _share(low, cost, high, self._exponent(index)))
        return Bounded(self.rungs[0][1], +1) if cost < self.rungs[0][0] else Bounded(self.rungs[-1][1], -1)

    def cost_of(self, loss: float) -> Bounded:
        """The least cost at which a baseline reaches this loss."""
        if loss >= self.rungs[0][1]:
            return Bounded(self.rungs[0][0], -(loss > self.rungs[0][1]))
        for index, ((low, first), (high, second)) in enumerate(pairwise(self.rungs)):
            if second <= loss:
                alpha, share = self._exponent(index), (first - loss) / (first - second)
                return Bounded(low * (1 + share * ((high / low) ** -alpha - 1)) ** (-1 / alpha))
        return Bounded(self.rungs[-1][0], +1)

    def _exponent(self, index: int) -> float:
        """By bisection. Near 0, a straight line in log cost, where no power law fits or none is known."""
        least, most = 1e-6, 2.0
        three = self.rungs[max(0, min(index, len(self.rungs) - 3)) :][:3]
        if len(three) < 3 or not three[0][1] > three[1][1] > three[2][1]:
            return least
        (low, first), (middle, second), (high, third) = three
        for _ in range(50):
            alpha = (least + most) / 2
            too_straight = _share(low, middle, high, alpha) < (first - second) / (first - third)
            least, most = (alpha, most) if too_straight else (least, alpha)
        return least


def _share(low: float, cost: float, high: float, alpha: float) -> float:
    """How much of a power law's fall from `low` to `high` has happened at `cost`."""
    return math.expm1(-alpha * math.log(cost / low)) / math.expm1(-alpha * math.log(high / low))
