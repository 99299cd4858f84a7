"""How far a run has come and how long the rest will take, from its logged steps. This file imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchtitan_tst.readable import show_duration
from torchtitan_tst.timeline import Timeline

WINDOW = 50  # logged steps that give the pace. It is long enough to hold a share of saves and validations


@dataclass(frozen=True)
class Progress:
    """Times are in seconds of training, without waits in a queue. They are None until two steps have been logged."""

    share_done: float
    seconds_to_switch: float | None  # None once it has come, too
    seconds_left: float | None

    @classmethod
    def of(
        cls,
        step: int,
        steps: int,
        switch_step: int,
        batch_sizes: Timeline[int],
        lines: Sequence[Mapping[str, Any]],
    ) -> "Progress":
        """`lines` are the latest of metrics.jsonl. A sequence is taken to cost the same in both phases."""
        share = min(1, batch_sizes.total(0, step) / batch_sizes.total(0, steps))
        if len(lines) < 2:
            return cls(share, None, None)
        first, last = lines[0], lines[-1]
        pace = (last["seconds"] - first["seconds"]) / batch_sizes.total(first["step"], last["step"])
        to_switch = pace * batch_sizes.total(step, switch_step) if step < switch_step else None
        return cls(share, to_switch, pace * batch_sizes.total(step, steps))

    def __str__(self) -> str:
        times = {"switch": self.seconds_to_switch, "end": self.seconds_left}
        known = [f"{what} in {show_duration(seconds)}" for what, seconds in times.items() if seconds]
        return ", ".join([f"{self.share_done:.1%} done", *known])
