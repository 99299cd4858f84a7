"""`data.skip_steps`: the batches to drop after a roll-back."""

import re
from collections.abc import Sequence

from torchtitan_tst.errors import UsageError


class Skips:
    """Each range removes batches from the sequence that the ranges listed before it left."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.ranges = [_parse(entry, "data.skip_steps") for entry in entries]

    def between(self, done: int, step: int) -> int:
        """How many batches are dropped on the way from the end of step `done` to the end of `step`."""
        return self._batch(step) - self._batch(done) - (step - done)

    @property
    def last_gap(self) -> int:
        """The last step that begins by dropping batches, or 0."""
        gap = 0
        for first, last in self.ranges:
            gap = max(first, gap - (last - first + 1))
        return gap

    def check_resume(self, step: int, applied: Sequence[Sequence[int]]) -> None:
        """Refuse a range that the checkpoint of `step`, saved under `applied`, has already trained on."""
        unmatched = [list(pair) for pair in applied]
        for first, last in self.ranges:
            if [first, last] in unmatched:
                unmatched.remove([first, last])
            elif first <= step:
                raise UsageError(
                    f"data.skip_steps names {first}-{last}, but the checkpoint of step {step} has already "
                    f"trained on step {first}. Set checkpoint.load_step to a step before {first}, or start "
                    f"the range after {step}."
                )

    def _batch(self, step: int) -> int:
        for first, last in reversed(self.ranges):
            if step >= first:
                step += last - first + 1
        return step


def from_one_log(entries: Sequence[str]) -> list[tuple[int, int]]:
    """Ranges that all count steps as one log does, in the order in which `Skips` drops just those batches."""
    merged: list[tuple[int, int]] = []
    for first, last in sorted(_parse(entry, "--skip") for entry in entries):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return merged[::-1]  # a range moves up only the batches after it


def _parse(entry: str, setting: str) -> tuple[int, int]:
    if match := re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", entry):
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last:
            return first, last
    raise UsageError(f'{setting} has {entry!r}. Give a step or a rising range from 1: "1200" or "1200-1250".')
