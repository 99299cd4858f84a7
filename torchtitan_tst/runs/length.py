"""A run's batch sizes, and its length in steps when the config gives that in tokens."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from torchtitan_tst.errors import UsageError
from torchtitan_tst.readable import parse_count
from torchtitan_tst.runs.description import Description, changes_between
from torchtitan_tst.superposition.config import Superposition
from torchtitan_tst.superposition.schedule import Schedule
from torchtitan_tst.timeline import Timeline, parse_numbers

MAX_STEPS = 2**40


def batch_sizes(first: int, entries: Sequence[str]) -> Timeline[int]:
    """The global batch size of each step, from `training.global_batch_size_from`."""
    changes = parse_numbers("training.global_batch_size_from", entries, "2001: 512")
    if wrong := [size for _, size in changes if size < 1 or size % 1]:
        raise UsageError(f"training.global_batch_size_from has {wrong[0]:g}. Give a whole number from 1.")
    return Timeline.of(first, [(step, int(size)) for step, size in changes])


def tokens_read(sizes: Timeline[int], schedule: Schedule, seq_len: int, done: int, last: int) -> int:
    """The tokens that the steps after `done` and up to `last` read."""
    in_bags = sizes.total(done, min(last, schedule.switch_step))
    return seq_len * (sizes.total(done, last) + in_bags * (schedule.input_bag - 1))


def steps_for_tokens(
    settings: Mapping[str, Any], section: Superposition, earlier: Description | None, done: int
) -> int:
    """The fewest steps that read `training.tokens` of the flat config `settings`.

    `earlier` describes the checkpoint of step `done` that the run goes on from. Its steps count as they were taken.
    """
    wanted, seq_len = _token_count(settings["training.tokens"]), settings["training.seq_len"]
    if settings["training.global_batch_size"] < 1:
        raise UsageError(
            "training.tokens needs training.global_batch_size, or the run's steps would change with its ranks."
        )
    sizes = batch_sizes(settings["training.global_batch_size"], settings["training.global_batch_size_from"])
    stored = None
    if earlier:
        sizes, was = earlier.batch_sizes.followed_by(sizes, done), earlier.settings
        changed = changes_between(was, settings).keys()
        moves = changed & {"superposition.ratio", "superposition.steps"} and done <= earlier.switch_step
        stored = (
            None if moves and section.bag_size not in (None, 1) else Schedule(**earlier.values["schedule"])
        )
        if (
            stored
            and sizes == earlier.batch_sizes
            and was.get("training.tokens") == settings["training.tokens"]
        ):
            return earlier.steps  # its switch was found together with it, so a new search could end sooner

    def tokens(steps: int) -> int:
        return tokens_read(sizes, stored or section.unchecked_schedule(steps), seq_len, 0, steps)

    return bisect_left(range(MAX_STEPS), wanted, key=tokens)


def _token_count(value: object) -> int:
    try:
        if (count := parse_count(str(value))) < 1:
            raise ValueError("it must be at least 1")
    except ValueError as error:
        raise UsageError(f"training.tokens = {value!r} is not a count of tokens: {error}.") from error
    return count
