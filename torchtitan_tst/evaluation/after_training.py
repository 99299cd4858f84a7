"""The `[evaluation]` section: checked before a run starts, and carried out when it ends."""

import gc
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch

from torchtitan_tst.errors import UsageError
from torchtitan_tst.evaluation.evaluate import evaluate, find_tasks
from torchtitan_tst.hub.options import Loading
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.sections import Evaluation


def check(section: Evaluation) -> None:
    """A misspelled task should not wait for the end of the run."""
    find_tasks(section.tasks, Path(section.data_dir) if section.data_dir else None)


def evaluate_run(
    folder: RunFolder, section: Evaluation, tables: Literal["device", "host"], *, wandb: bool
) -> None:
    """Score the last checkpoint, unless an earlier launch has."""
    if max(folder.saved_steps()) in folder.score_files():
        return
    gc.collect()  # the trainer still holds the device's memory
    torch.cuda.empty_cache()
    options: dict[str, Any] = asdict(section) | {
        "data_dir": Path(section.data_dir) if section.data_dir else None
    }
    try:
        evaluate(
            folder.path, loading=Loading(tables=tables), wandb=wandb and bool(folder.wandb_run()), **options
        )
    except UsageError as error:
        raise UsageError(
            f"The run has finished and is saved, but `tst eval {folder.path}` failed: {error}"
        ) from error
