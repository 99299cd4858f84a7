"""The `[superposition]` section."""

from dataclasses import dataclass
from typing import Literal

from torchtitan_tst.errors import UsageError
from torchtitan_tst.superposition.schedule import Schedule

DEFAULT_RATIO = 0.3
MAX_BAG_SIZE = 1024


@dataclass
class Superposition:
    """Token superposition: train on bags of tokens first, then recover with ordinary next-token training."""

    bag_size: int | None = None
    """Tokens in a bag. The paper advises 4 to 8. Unset or 1: ordinary training."""

    ratio: float | None = None
    """Share of training.steps spent in superposition. 0.3 if neither this nor steps is set."""

    steps: int | None = None
    """Steps spent in superposition, in place of ratio."""

    weighting: Literal["auto", "uniform", "power_law", "exponential", "first"] = "auto"
    """How a bag's targets are weighted. auto is uniform below a bag size of 8, and power_law from 8."""

    sides: Literal["both", "input", "output"] = "both"
    """Where bags are used. output reads no more text than ordinary training."""

    redraw: bool = False
    """Draw the embedding and the head again at the switch. The paper's ablation: it loses the gain."""

    def schedule(self, total_steps: int) -> Schedule:
        """The schedule of a fresh run of this many steps."""
        self._check()
        if self.bag_size in (None, 1):
            return Schedule()
        assert self.bag_size is not None
        ratio = DEFAULT_RATIO if self.ratio is None else self.ratio
        switch_step = round(ratio * total_steps) if self.steps is None else self.steps
        setting = (
            f"superposition.ratio = {ratio}" if self.steps is None else f"superposition.steps = {self.steps}"
        )
        if switch_step >= total_steps:
            raise UsageError(
                f"{setting} leaves none of training.steps = {total_steps} for recovery, so the model would "
                "never learn to predict one token. Lower it; the paper advises a ratio of 0.2 to 0.4."
            )
        return Schedule(switch_step, self.bag_size, self.sides, self.weighting) if switch_step else Schedule()

    def _check(self) -> None:
        if self.bag_size is None:
            if vars(self) != vars(Superposition()):
                raise UsageError(
                    "[superposition] has no bag_size. Set superposition.bag_size, for example to 6."
                )
        elif not 1 <= self.bag_size <= MAX_BAG_SIZE:
            raise UsageError(
                f"superposition.bag_size = {self.bag_size} must be from 1 to {MAX_BAG_SIZE}. "
                "The paper advises 4 to 8; 1 is ordinary training."
            )
        if self.ratio is not None and self.steps is not None:
            raise UsageError("superposition.ratio and superposition.steps are both set. Keep one of them.")
        if self.ratio is not None and not 0 <= self.ratio < 1:
            raise UsageError(
                f"superposition.ratio = {self.ratio} must be at least 0, and below 1 to leave steps for "
                "recovery. The paper advises 0.2 to 0.4."
            )
        if self.steps is not None and self.steps < 0:
            raise UsageError(f"superposition.steps = {self.steps} must be 0 or more.")
