"""The `[evaluation]` section: checked before a run starts, and carried out when it ends."""

import gc
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.evaluate import evaluate, find_tasks
from torchtitan_tst.hub.options import Loading
from torchtitan_tst.titan.architecture import FAMILY_OF


def check(config: Any) -> None:
    """A misspelled task should not wait for the end of the run."""
    section = config.evaluation
    if not config.checkpoint.enable or config.model.name not in FAMILY_OF.values():
        raise UsageError("evaluation.tasks needs checkpoint.enable = true, and a llama3 or qwen3 model.")
    find_tasks(section.tasks, Path(section.data_dir) if section.data_dir else None)


def evaluate_run(config: Any) -> None:
    gc.collect()  # the trainer still holds the device's memory
    torch.cuda.empty_cache()
    options = asdict(config.evaluation)
    options["data_dir"] = Path(options["data_dir"]) if options["data_dir"] else None
    folder = Path(config.job.dump_folder)
    loading = Loading(tables=config.stem.placement if config.stem.layers else "device")
    wandb = config.metrics.enable_wandb and (folder / "wandb_run_id").is_file()
    try:
        evaluate(folder, loading=loading, wandb=wandb, **options)
    except UsageError as error:
        raise UsageError(
            f"The run has finished and is saved, but `tst eval {folder}` failed: {error}"
        ) from error
