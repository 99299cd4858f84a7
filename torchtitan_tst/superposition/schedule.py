"""Which phase a step is in, and how much each of a bag's targets counts."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from torchtitan_tst.superposition.bags import Sides

Weighting = Literal["auto", "uniform", "power_law", "exponential", "first"]
Phase = Literal["superposition", "next_token"]

POWER_LAW_FROM = 8  # the paper finds uniform better at 4, power law better at 16, and a tie at 8


def slot_weights(weighting: Weighting, bag_size: int) -> Tensor:
    """The weight of each slot in a bag of targets, scaled to a mean of 1."""
    slot = torch.arange(1, bag_size + 1, dtype=torch.float64)
    if weighting == "auto":
        weighting = "power_law" if bag_size >= POWER_LAW_FROM else "uniform"
    weights = {
        "uniform": torch.ones_like(slot),
        "power_law": 1 / slot,
        "exponential": torch.exp(-slot),
        "first": (slot == 1).double(),
    }[weighting]
    return (weights / weights.mean()).float()


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1. Those up to and including `switch_step` use bags."""

    switch_step: int = 0
    bag_size: int = 1
    sides: Sides = "both"
    weighting: Weighting = "auto"

    def phase(self, step: int) -> Phase:
        """The phase of this step: superposition up to and including the switch step, and next-token after it."""
        return "superposition" if step <= self.switch_step else "next_token"

    def bag_size_at(self, step: int) -> int:
        """The bag size at this step, which is 1 after the switch."""
        return self.bag_size if step <= self.switch_step else 1

    @property
    def input_bag(self) -> int:
        """Tokens that a position reads before the switch."""
        return 1 if self.sides == "output" else self.bag_size

    @property
    def target_bag(self) -> int:
        """Tokens that a position predicts before the switch."""
        return 1 if self.sides == "input" else self.bag_size
