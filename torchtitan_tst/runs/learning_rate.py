"""The parts of a learning-rate schedule that a run's owner must know. This file imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torchtitan_tst.errors import UsageError
from torchtitan_tst.timeline import Timeline, parse_numbers


class ScheduleSettings(Protocol):
    """The lengths in a config's `[lr_scheduler]`."""

    warmup_steps: int
    total_steps: int | None
    decay_ratio: float | None


def lr_phases(section: ScheduleSettings, steps: int) -> dict[str, int]:
    """The lengths in a warmup-stable-decay schedule."""
    total = steps if section.total_steps is None else section.total_steps
    warmup = min(int(section.warmup_steps), total)
    decay = total if section.decay_ratio is None else round(total * section.decay_ratio)
    return {"total": total, "warmup": warmup, "decay": min(decay, total - warmup)}


def last_flat_step(phases: Mapping[str, int]) -> int:
    """The last step that a longer run would share: the decay begins after it."""
    return phases["total"] - phases["decay"]


def step_before_decay(phases: Mapping[str, int] | None) -> int | None:
    """`last_flat_step`, if the schedule has both a flat part and a decay. An extended run goes on from there."""
    return (
        last_flat_step(phases)
        if phases and 0 < phases["decay"] < phases["total"] - phases["warmup"]
        else None
    )


def lr_scales(entries: Sequence[str]) -> Timeline[float]:
    """`optimizer.lr_scale_from`, as the factor of each step."""
    scales = Timeline.of(1.0, parse_numbers("optimizer.lr_scale_from", entries, "1001: 0.5"))
    if scales.at(1) != 1:
        raise UsageError("optimizer.lr_scale_from cannot begin at step 1. Change optimizer.lr instead.")
    return scales


@dataclass(frozen=True)
class SecondWarmup:
    """A straight climb from a decayed rate to that of a longer schedule, which would otherwise be a jump."""

    after_step: int
    level: float  # the factor of the peak rate at which the shorter schedule stood
    steps: int

    def factor(self, step: int, scheduled: float) -> float:
        """In place of the factor that the schedule gives this step."""
        climbed = (step - self.after_step) / self.steps
        return (
            min(scheduled, self.level + (scheduled - self.level) * climbed) if 0 < climbed < 1 else scheduled
        )
