"""What a dump folder says of its run right now. It reads a few small files, and imports no torch."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Literal

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import Description, Launch
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.identity import decides_result
from torchtitan_tst.runs.metrics_file import latest_metrics
from torchtitan_tst.runs.progress import WINDOW, Progress
from torchtitan_tst.runs.state import LaunchState, is_running
from torchtitan_tst.runs.steering import Steering

LINES_SEARCHED = 20_000  # for the last held-out loss
KILLED = "It ended without a word: it was killed, ran out of host memory, or lost its machine."


@dataclass(frozen=True)
class Status:
    """These fields are the keys of `tst status --json`. What is not known yet is None."""

    run: str
    state: Literal["running", "stopped", "failed", "finished"]
    step: int
    steps: int
    switch_step: int
    phase: str | None
    loss: float | None
    val_loss: float | None
    val_step: int | None
    tokens: int | None
    tokens_per_second: float | None
    share_done: float
    seconds_to_switch: float | None
    seconds_left: float | None
    checkpoints: list[int]
    last_error: str | None
    last_error_time: str | None
    pending: list[str]
    history: list[str]


def read_status(path: Path) -> Status:
    """The status of the run in this dump folder."""
    folder = RunFolder.open(path)
    try:
        return _status(folder)
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise UsageError(
            f"A file in {path} cannot be read, or is not as the run wrote it: {error!r}."
        ) from error


def _status(folder: RunFolder) -> Status:
    description, launches, saved = folder.description(), folder.launches(), list(folder.saved_steps())
    assert description is not None
    # In this order, since a launch notes its end before it lets go of the lock.
    is_live, launch = is_running(folder), LaunchState.read(folder)
    recent = list(islice(latest_metrics(folder.path), WINDOW))
    last = recent[0] if recent else {}
    first_step = next((each.first_step for each in reversed(launches) if not each.live), 1)
    step = max(last.get("step", 0), first_step - 1) if launch.step is None else launch.step
    this_launch = list(takewhile(lambda line: line["step"] >= first_step, recent))
    lines = (this_launch if len(this_launch) > 1 else recent)[::-1]
    progress = Progress.of(step, description.steps, description.switch_step, description.batch_sizes, lines)
    searched = islice(latest_metrics(folder.path), LINES_SEARCHED)
    validated = next((line for line in searched if "val_loss" in line), {})

    state, error, error_time = (
        _state(description, launch, is_live, step, saved),
        launch.error,
        launch.error_time,
    )
    if state == "failed" and launch.state == "started":
        error, error_time = KILLED, None
    return Status(
        run=str(folder.path),
        state=state,
        step=step,
        steps=description.steps,
        switch_step=description.switch_step,
        phase=last.get("phase"),
        loss=last.get("loss"),
        val_loss=validated.get("val_loss"),
        val_step=validated.get("step"),
        tokens=last.get("tokens"),
        tokens_per_second=_tokens_per_second(lines),
        **vars(progress),
        checkpoints=saved,
        last_error=error,
        last_error_time=error_time,
        pending=list(_pending(folder)),
        history=[
            event for number, each in enumerate(launches) for event in _events(each, is_first=number == 0)
        ],
    )


def _state(description: Description, launch: LaunchState, is_live: bool, step: int, saved: list[int]) -> Any:
    checkpoint = description.values["checkpoint"]
    if is_live:
        return "running"
    if max(saved, default=-1) >= (0 if checkpoint["create_seed_checkpoint"] else description.steps):
        return "finished"
    if launch.state != "ended":
        return "failed"
    # Without a record of its end, a run whose last save was cut short must not pass for finished.
    return "finished" if step >= description.steps and (launch.step or not saved) else "stopped"


def _tokens_per_second(lines: list[dict[str, Any]]) -> float | None:
    """Of all ranks, in the present phase."""
    in_phase = [line for line in lines if line["phase"] == lines[-1]["phase"]]
    if len(in_phase) < 2 or not (seconds := in_phase[-1]["seconds"] - in_phase[0]["seconds"]):
        return None
    return (in_phase[-1]["tokens"] - in_phase[0]["tokens"]) / seconds


def _pending(folder: RunFolder) -> Iterator[str]:
    if folder.stop_file.exists():
        yield "save and stop"
    if folder.switch_file.exists():
        yield "end superposition"
    if rollback := Steering.read(folder).pending_rollback:
        yield f"roll back to step {rollback.roll_back_to}, at the next launch"


def _events(launch: Launch, *, is_first: bool) -> Iterator[str]:
    """Restarts that change nothing are left out. The first launch lists the changes that its config scheduled."""
    where = f"{launch.time}, step {launch.first_step}"
    if is_first:
        yield f"{where}: started on {launch.ranks} × {launch.device}"
        yield from (f"{where}: {key} = {json.dumps(value)}" for key, value in launch.scheduled.items())
    if launch.extended:
        yield f"{where}: extended, from before the decay"
    elif launch.rolled_back:
        yield f"{where}: rolled back"
    for key, (old, new) in launch.changes.items():
        if decides_result(key):
            yield f"{where}: {key} = {json.dumps(new)}, was {json.dumps(old)}"
