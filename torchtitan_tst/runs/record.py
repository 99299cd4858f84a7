"""What a checkpoint remembers of its run, and where that makes the run start."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.runs.description import changes_between
from torchtitan_tst.runs.identity import refuse_changes
from torchtitan_tst.runs.learning_rate import SecondWarmup, last_flat_step
from torchtitan_tst.runs.origin import Origin
from torchtitan_tst.superposition.schedule import Schedule

VERSION = 2
KEY = "run"  # saved with the loader, but read directly, so that leaving the loader out does not lose it

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """A run after `step` steps."""

    step: int = 0
    schedule: Schedule = field(default_factory=Schedule)
    stem: dict[str, Any] | None = None
    model: dict[str, Any] = field(default_factory=dict)
    tokens: int = 0
    positions: int = 0
    seconds: float = 0.0
    second_warmup: SecondWarmup | None = None

    def to_json(self) -> str:
        """As a checkpoint stores it."""
        return json.dumps({"version": VERSION, **asdict(self)})

    @classmethod
    def read(cls, saved: SavedState) -> "Record":
        """The record in a full checkpoint. One from stock TorchTitan is an ordinary dense run's."""
        if f"dataloader.{KEY}" not in saved:
            ranks = saved["dataloader.world_size"] if "dataloader.world_size" in saved else 1
            seen = saved["train_state.ntokens_seen"] * ranks
            return cls(step=saved["train_state.step"], tokens=seen, positions=seen)
        values = json.loads(saved[f"dataloader.{KEY}"])
        refuse_newer_format(saved.path, values.pop("version"), VERSION)
        if warmup := values.get("second_warmup"):
            values["second_warmup"] = SecondWarmup(**warmup)
        return cls(**{**values, "schedule": Schedule(**values["schedule"])})


def unseen_settings(args: Any) -> dict[str, Any]:
    """The `[model]` settings that change what a model computes, but not the shapes of its weights."""
    return {
        **{key: getattr(args, key, None) for key in ("n_heads", "rope_theta", "norm_eps", "attn_mask_type")},
        "rope_scaling_factor": getattr(getattr(args, "rope_scaling_args", None), "scaling_factor", None),
        "top_k": getattr(getattr(args, "moe_args", None), "top_k", None),
        "tie_embeddings": getattr(args, "enable_weight_tying", False),
    }


def continued(
    origin: Origin, fresh: Record, settings: Mapping[str, Any], phases: Mapping[str, int] | None
) -> Record:
    """The record to go on from, given the one that the flat config `settings` would start with.

    `phases` are those of its LR schedule, if known. A branch is a new run that starts from another's checkpoint.
    """
    saved, branch = origin.saved, origin.foreign
    if "train_state.step" not in saved:
        raise UsageError(
            f"{saved.path} holds only weights, so its run cannot be continued. To start from them, use a new "
            "job.dump_folder, with checkpoint.initial_load_path and checkpoint.initial_load_model_only = true."
        )
    record = Record.read(saved)
    dense = {"layers": [], "bigram_rows": 0}
    refuse_changes(saved.path, dense | (record.stem or {}), dense | (fresh.stem or {}), "stem.")
    if not branch:  # a new stage may change them, as context extension does
        refuse_changes(saved.path, record.model, fresh.model, "model.")
    schedule = _continued_schedule(origin, record, fresh.schedule, settings)
    if schedule.switch_step >= settings["training.steps"] and record.step < schedule.switch_step:
        raise UsageError(
            f"training.steps = {settings['training.steps']} ends before this run's switch, which is stored as step "
            f"{schedule.switch_step}. Raise it."
        )
    warmup = _second_warmup(origin, record.step, phases) or record.second_warmup
    return replace(record, schedule=schedule, model=fresh.model, second_warmup=warmup)


def _second_warmup(origin: Origin, step: int, phases: Mapping[str, int] | None) -> SecondWarmup | None:
    """For a run that is made longer after its decay has begun, and does not go back to before it."""
    was, saved = origin.description and origin.description.values["lr_phases"], origin.saved
    if not (phases and was and phases["warmup"]) or "lr_scheduler" in origin.not_loaded:
        return None
    if phases["total"] <= was["total"] or step <= last_flat_step(was):
        return None
    rate, peak = max(saved["lr_scheduler._last_lr"]), max(saved["lr_scheduler.base_lrs"])
    logger.info(
        f"The run's decay had begun, so its learning rate climbs back over {phases['warmup']:,} steps."
    )
    return SecondWarmup(step, rate / (peak or 1), phases["warmup"])


def _continued_schedule(
    origin: Origin, record: Record, now: Schedule, settings: Mapping[str, Any]
) -> Schedule:
    """The switch moves only when its own settings change. A new `training.steps` leaves it where it is."""
    was, where = record.schedule, origin.saved.path
    before = origin.description.settings if origin.description else {}
    in_recovery = record.step >= was.switch_step
    if (
        in_recovery
        and not now.switch_step
        and (origin.foreign or before.get("superposition.bag_size", 0) in (None, 1))
    ):
        return was  # a branch in recovery needs no [superposition], and nor do its restarts
    keys = ("bag_size", "sides", "weighting")
    old, new = ({key: getattr(schedule, key) for key in keys} for schedule in (was, now))
    refuse_changes(where, old, new, "superposition.")
    if 0 < was.switch_step < record.step:
        refuse_changes(where, before, {"superposition.redraw": settings["superposition.redraw"]})
    if now.switch_step == was.switch_step:
        return was
    length = {key: settings[key] for key in ("superposition.ratio", "superposition.steps")}
    if length["superposition.steps"] is None and not changes_between(before, length):
        logger.info(f"The switch stays after step {was.switch_step}, as stored in {where}.")
        return was
    if record.step > min(was.switch_step, now.switch_step):
        key = "superposition.ratio" if length["superposition.steps"] is None else "superposition.steps"
        raise UsageError(
            f"{key} puts the switch after step {now.switch_step}, but {where} has trained {record.step} steps with "
            f"the switch after step {was.switch_step}. Set superposition.steps = {was.switch_step}"
            + ("." if in_recovery else f", or {record.step} to end superposition now.")
        )
    return now
