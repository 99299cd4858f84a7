"""Plan a run's way past a loss spike: the checkpoint to go back to, the batches to drop, and a lower rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.loading.skips import Skips, from_one_log
from torchtitan_tst.data.loading.weights import weights_by_step
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.folder import METADATA, RunFolder
from torchtitan_tst.runs.learning_rate import last_flat_step, lr_scales
from torchtitan_tst.runs.state import is_running
from torchtitan_tst.runs.steering import Action, Steering, count_launches

SKIPS, SCALES = "data.skip_steps", "optimizer.lr_scale_from"


@dataclass(frozen=True)
class Rollback:
    """What the run's next launch will do. `settings` are those of a run configured that way from the start."""

    step: int
    settings: dict[str, list[str]]
    stopping: bool  # the run was live, and has been asked to stop
    replaced_another: bool


def roll_back(folder: RunFolder, to: int | None, skip: Sequence[str], lr_scale: float) -> Rollback:
    """Have the next launch roll back. `skip` has ranges of steps as the run's log numbers them."""
    if not 0 < lr_scale < math.inf:
        raise UsageError(f"--lr-scale {lr_scale} must be above 0. To halve the rate, give 0.5.")
    ranges = from_one_log(skip)
    step = _checkpoint_before(folder, to, min((first for first, _ in ranges), default=None))
    description, steering = folder.description(), Steering.read(folder)
    assert description is not None
    skips_ahead = ranges or Skips(description.settings[SKIPS]).last_gap > step + 1
    if skips_ahead and folder.switch_file.exists():
        raise UsageError(
            f"`tst switch` is still to be done, and would give other batches to the skipped steps. Remove "
            f"{folder.switch_file}. You can give `tst switch` again after those steps, if they have bags."
        )
    _refuse_a_change_between(ranges, description)
    was = {key: description.settings[key] for key in (SKIPS, SCALES)}
    now = {SKIPS: was[SKIPS] + [f"{first}-{last}" for first, last in ranges], SCALES: was[SCALES]}
    if lr_scale != 1:
        scales = lr_scales(was[SCALES])
        if step == 0:
            raise UsageError(
                "--lr-scale cannot apply from step 1. Change optimizer.lr in the config instead."
            )
        steps = sorted({step + 1, *(first for first, _ in scales.changes[1:])})
        now[SCALES] = [
            f"{first}: {scales.at(first) * (lr_scale if first > step else 1):.15g}" for first in steps
        ]
    changed = [key for key in now if now[key] != was[key]]
    was, now = ({key: values[key] for key in changed} for values in (was, now))

    while mark := folder.rollback_mark(step):  # left by an earlier rollback to the same step
        mark.unlink()
    earlier = steering.pending_rollback
    steering.add(Action(was, now, step, count_launches(folder)), replacing=earlier)
    if is_live := is_running(folder):
        folder.stop_file.touch()
    return Rollback(step, now, is_live, earlier is not None)


def _refuse_a_change_between(ranges: list[tuple[int, int]], description: Description) -> None:
    """Later batches move up, but a change stays at its step. Across one, other batches would be dropped."""
    if not ranges:
        return
    first, last, switch = ranges[-1][0], ranges[0][1], description.switch_step
    phases, settings = description.values["lr_phases"], description.settings
    earlier_gap = Skips(settings[SKIPS]).last_gap
    plan = ReadPlan(
        1, 1, max(last, earlier_gap), switch, decay_step=last_flat_step(phases) + 1 if phases else 1
    )
    data = Data(
        **{key: settings[f"data.{key}"] for key in ("weights", "weights_from", "superposition_weights")}
    )
    changes = {step: "mix" for step, _ in weights_by_step(data, plan).changes}
    changes |= {step: "batch size" for step, _ in description.batch_sizes.changes} | {switch + 1: "phase"}
    if step := max((step for step in changes if first < step <= last), default=None):
        later = " ".join(f"{max(start, step)}-{end}" for start, end in ranges[::-1] if end >= step)
        raise UsageError(
            f"The run's {changes[step]} changes at step {step}, so batches from before and after it cannot be dropped "
            f"together. Skip steps on one side only, as in --skip {later}. To go further back, add --to."
        )
    if step := max((step for step in changes if first < step <= earlier_gap), default=None):
        raise UsageError(
            f"The run already drops batches at step {earlier_gap}, after its {changes[step]} changes at step {step}. "
            f"Skipping steps before that change would bring them back. Skip only steps from {step} on, or go back "
            "with --to and --lr-scale alone."
        )


def _checkpoint_before(folder: RunFolder, to: int | None, first_skipped: int | None) -> int:
    saved = [step for step, path in folder.saved_steps().items() if (path / METADATA).is_file()]
    has = f"{folder.path} has checkpoints of steps {saved}." if saved else f"{folder.path} has no checkpoint."
    if to is None and first_skipped is None:
        raise UsageError(f"Give --skip with the steps of the spike, or --to with a checkpoint's step. {has}")
    if to is not None and to not in saved:
        raise UsageError(f"There is no checkpoint of step {to}. {has}")
    usable = [step for step in saved if to in (None, step) and step < (first_skipped or math.inf)]
    if not usable:
        raise UsageError(f"To skip step {first_skipped}, the run must go back to an earlier step. {has}")
    return usable[-1]
