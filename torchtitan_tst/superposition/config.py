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
    """Tokens in a bag, up to 1,024. The paper advises 4 to 8. Unset or 1: ordinary training."""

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
        schedule = self.unchecked_schedule(total_steps)
        if schedule.switch_step >= total_steps > 0:
            key, value = ("ratio", self._ratio) if self.steps is None else ("steps", self.steps)
            raise UsageError(
                f"superposition.{key} = {value} leaves none of training.steps = {total_steps} for recovery, so the "
                "model would never learn to predict one token. Lower it; the paper advises a ratio of 0.2 to 0.4."
            )
        return schedule

    def unchecked_schedule(self, total_steps: int) -> Schedule:
        """`schedule`, even if it leaves no step for recovery."""
        self._check()
        switch_step = round(self._ratio * total_steps) if self.steps is None else self.steps
        if self.bag_size is None or self.bag_size == 1 or not switch_step:
            return Schedule()
        return Schedule(switch_step, self.bag_size, self.sides, self.weighting)

    @property
    def _ratio(self) -> float:
        return DEFAULT_RATIO if self.ratio is None else self.ratio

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
