"""The mix that `[data]` asks for at each step."""

import math
from collections.abc import Sequence

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.mix import Mix
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.errors import UsageError
from torchtitan_tst.timeline import Timeline, parse_changes

Weights = tuple[int, ...]


def lowest_terms(weights: Sequence[float]) -> Weights:
    """Whole numbers in the same ratio, without zeros at the end. So a source that joins later changes nothing."""
    whole = Mix(weights).weights
    return tuple(whole[: max(number for number, weight in enumerate(whole, 1) if weight)])


def weights_by_step(data: Data, plan: ReadPlan) -> Timeline[Weights]:
    """`superposition_weights` is a first mix, which gives way to `weights` at the switch."""
    first, changes = data.weights or [1], _changes(data, plan.switch_step + 1, plan.decay_step)
    if data.superposition_weights:
        first, changes = data.superposition_weights, [(plan.switch_step + 1, first), *changes]
    return Timeline.of(lowest_terms(first), [(step, lowest_terms(weights)) for step, weights in changes])


def check_weights(data: Data) -> None:
    """Refuse weights that do not fit `data.train`, whatever the run's schedule."""
    mixes = [("superposition_weights", data.superposition_weights), ("weights", data.weights)]
    mixes = [mix for mix in mixes if mix[1]] + [("weights_from", mix) for _, mix in _changes(data, 1, 1)]
    if not mixes:
        return
    if not data.train:
        raise UsageError(f"data.{mixes[0][0]} needs data.train, the sources to mix.")
    if not data.weights:
        raise UsageError(
            f"data.{mixes[0][0]} needs data.weights too, for the other steps. If the run has read one source so far, "
            "that is data.weights = [1]."
        )
    # Only a source that joins later may go without a weight, so some mix must have one for each source.
    must_be_whole = [max(mixes, key=lambda mix: len(mix[1]))] if data.weights_from else mixes
    for setting, weights in must_be_whole:
        if len(weights) != len(data.train):
            raise UsageError(
                f"data.{setting} has {len(weights)} values and data.train {len(data.train)}. Give one each."
            )
    for setting, weights in mixes:
        if not (any(weights) and all(0 <= weight < math.inf for weight in weights)):
            raise UsageError(
                f"data.{setting} is {weights}. Use numbers of 0 or more, and at least one above 0."
            )


def _changes(data: Data, switch: int, decay: int) -> list[tuple[int, list[float]]]:
    named_steps = {"switch": switch, "decay": decay}
    return parse_changes("data.weights_from", data.weights_from, "18001: 0.2 0.8", named_steps)
