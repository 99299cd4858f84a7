"""What a checkpoint remembers of its run, and where that makes the run start."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torchtitan.tools.logging import logger

from torchtitan_tst.errors import UsageError
from torchtitan_tst.superposition.schedule import Schedule
from torchtitan_tst.titan.config import Config
from torchtitan_tst.titan.resume import SavedState

VERSION = 1
KEY = "run"  # saved with the loader, but read directly, so that leaving the loader out does not lose it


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

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})

    @classmethod
    def read(cls, saved: SavedState) -> "Record":
        """The record in a full checkpoint. One from stock TorchTitan is an ordinary dense run's."""
        if f"dataloader.{KEY}" not in saved:
            ranks = saved["dataloader.world_size"] if "dataloader.world_size" in saved else 1  # noqa: SIM401
            seen = saved["train_state.ntokens_seen"] * ranks
            return cls(step=saved["train_state.step"], tokens=seen, positions=seen)
        values = json.loads(saved[f"dataloader.{KEY}"])
        if values.pop("version") > VERSION:
            raise UsageError(
                f"{saved.path} was saved by a newer torchtitan-tst. Upgrade it to open this run."
            )
        return cls(**{**values, "schedule": Schedule(**values["schedule"])})


def unseen_settings(args: Any) -> dict[str, Any]:
    """The `[model]` settings that change what a model computes, but not the shapes of its weights."""
    return {
        **{key: getattr(args, key, None) for key in ("n_heads", "rope_theta", "norm_eps", "attn_mask_type")},
        "rope_scaling_factor": getattr(getattr(args, "rope_scaling_args", None), "scaling_factor", None),
        "top_k": getattr(getattr(args, "moe_args", None), "top_k", None),
        "tie_embeddings": getattr(args, "enable_weight_tying", False),
    }


def continued(saved: SavedState, fresh: Record, config: Config, *, branch: bool) -> Record:
    """The record to go on from, given the one that this config would start with.

    A branch is a new run that starts from another's checkpoint. Only a branch may move the switch.
    """
    if "train_state.step" not in saved:
        raise UsageError(
            f"{saved.path} holds only weights, so its run cannot be continued. To start from them, use a new "
            "job.dump_folder, with checkpoint.initial_load_path and checkpoint.initial_load_model_only = true."
        )
    record = Record.read(saved)
    was, now = record.schedule, fresh.schedule
    in_recovery = record.step >= was.switch_step
    if not (branch and in_recovery and not now.switch_step):
        keys = ("bag_size", "sides", "weighting")
        _refuse_changes(
            saved.path, "superposition", *({key: getattr(s, key) for key in keys} for s in (was, now))
        )
    _refuse_changes(saved.path, "stem", record.stem or {"layers": []}, fresh.stem or {"layers": []})
    if not branch:  # a new stage may change them, as context extension does
        _refuse_changes(saved.path, "model", record.model, fresh.model)
    record = replace(record, model=fresh.model)
    if branch and config.superposition.steps and record.step <= min(was.switch_step, now.switch_step):
        return replace(record, schedule=now)
    if now.switch_step not in (0, was.switch_step):
        logger.warning(f"The switch stays after step {was.switch_step}, as stored in {saved.path}.")
    if was.switch_step >= config.training.steps and not in_recovery:
        raise UsageError(
            f"training.steps = {config.training.steps} ends before this run's switch, which is stored as step "
            f"{was.switch_step}. Raise it."
        )
    return record


def _refuse_changes(path: Path, section: str, was: dict[str, Any], now: dict[str, Any]) -> None:
    for key, value in was.items():
        if now.get(key) != value:
            raise UsageError(
                f"{section}.{key} is {now.get(key)!r}, but {path} was trained with {value!r}. Set it back to "
                "resume, or use a new job.dump_folder for a new run."
            )
