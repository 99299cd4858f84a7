"""A setting whose value changes at given steps, such as a mix or a batch size. This file imports no torch."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torchtitan_tst.errors import UsageError


@dataclass(frozen=True)
class Timeline[T]:
    """Each value, with the step from which it holds. Steps count from 1."""

    changes: tuple[tuple[int, T], ...]

    @classmethod
    def of(cls, first: T, later: Iterable[tuple[int, T]] = ()) -> "Timeline[T]":
        """`later` may be in any order. Of two values for one step, the one listed last holds."""
        changes: list[tuple[int, T]] = []
        for step, value in sorted(({1: first} | dict(later)).items()):
            if not changes or value != changes[-1][1]:
                changes.append((step, value))
        return cls(tuple(changes))

    @property
    def values(self) -> list[T]:
        """In the order in which they hold."""
        return [value for _, value in self.changes]

    def at(self, step: int) -> T:
        """The value that this step uses."""
        return self.changes[bisect_right(self.changes, max(step, 1), key=lambda change: change[0]) - 1][1]

    def spans(self, done: int, last: int) -> Iterator[tuple[range, T]]:
        """The steps after `done` and up to `last`, cut wherever the value changes."""
        ends = [step for step, _ in self.changes[1:]] + [last + 1]
        for (first, value), end in zip(self.changes, ends, strict=True):
            if steps := range(max(first, done + 1), min(end, last + 1)):
                yield steps, value

    def total(self: "Timeline[int]", done: int, last: int) -> int:
        """The sum of the values of the steps after `done` and up to `last`."""
        return sum(len(steps) * value for steps, value in self.spans(done, last))

    def followed_by(self, other: "Timeline[T]", after: int) -> "Timeline[T]":
        """These values up to the step `after`, and the other's from the next step on."""
        past = [change for change in self.changes if change[0] <= after]
        future = [change for change in other.changes if change[0] > after + 1]
        return self.of(self.at(1), [*past, (after + 1, other.at(after + 1)), *future])


def parse_changes(
    key: str, entries: Sequence[str], example: str, named_steps: Mapping[str, int] | None = None
) -> list[tuple[int, list[float]]]:
    """Read the setting `key`, whose entries are a step, a colon and numbers, such as "18001: 0.2 0.8"."""
    changes, seen, named_steps = [], set(), named_steps or {}
    for entry in entries:
        when, _, text = (part.strip() for part in entry.partition(":"))
        try:
            step = named_steps[when] if when in named_steps else int(when)
            numbers = [float(word) for word in text.replace(",", " ").split()]
        except ValueError:
            step, numbers = 0, []
        if step < 1 or not numbers or not all(0 <= number < math.inf for number in numbers):
            names = "".join(f', or "{name}"' for name in named_steps)
            raise UsageError(
                f'{key} has {entry!r}. Write it like "{example}": first the step (from 1{names}), then a colon, '
                "then the value from that step on (0 or more)."
            )
        if when in seen:
            raise UsageError(f"{key} names step {when} twice. Keep one.")
        seen.add(when)
        changes.append((step, numbers))
    return changes


def parse_numbers(key: str, entries: Sequence[str], example: str) -> list[tuple[int, float]]:
    """`parse_changes`, for a setting that is one number."""
    changes = parse_changes(key, entries, example)
    for entry, (_, numbers) in zip(entries, changes, strict=True):
        if len(numbers) > 1:
            raise UsageError(f'{key} has {entry!r}. Give one number for each step, like "{example}".')
    return [(step, numbers[0]) for step, numbers in changes]
