"""Find the checkpoint that a run will continue from, and read small values out of it.

TorchTitan restores a checkpoint last, once everything is built. Looking first lets a run know its step,
and refuse a resume that would go wrong, before any weights are allocated.
"""

import re
import shutil
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import STORAGE_TYPES

from torchtitan_tst.errors import UsageError


@dataclass(frozen=True)
class SavedState:
    """A complete checkpoint folder. Keys are flat, as in `dataloader.dp_rank_0` or `train_state.step`."""

    path: Path

    @cached_property
    def entries(self) -> dict[str, STORAGE_TYPES]:
        return dcp.FileSystemReader(self.path).read_metadata().state_dict_metadata

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __getitem__(self, key: str) -> Any:
        """The value of one entry that is not a tensor."""
        values: dict[str, Any] = {key: None}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.load(values, checkpoint_id=self.path, no_dist=True)
        return values[key]


def saved_steps(folder: Path) -> dict[int, Path]:
    """The complete checkpoints in a folder, oldest first. Their metadata is the last thing written."""
    found = {
        int(match[1]): path
        for path in folder.glob("step-*")
        if (match := re.fullmatch(r"step-(\d+)", path.name))
        and ((path / ".metadata").is_file() or (path / "model.safetensors.index.json").is_file())
    }
    return dict(sorted(found.items()))


@dataclass(frozen=True)
class Origin:
    """The checkpoint that TorchTitan is about to load."""

    saved: SavedState
    weights_only: bool
    foreign: bool  # it belongs to another run


def checkpoint_folder(config: Any) -> Path:
    return Path(config.job.dump_folder, config.checkpoint.folder)


def find_origin(config: Any) -> Origin | None:
    """None for random weights, and for Hugging Face's."""
    checkpoint, folder = config.checkpoint, checkpoint_folder(config)
    if not checkpoint.enable:
        return None
    if own := saved_steps(folder):
        step = max(own) if checkpoint.load_step == -1 else checkpoint.load_step
        if step not in own:
            raise UsageError(f"checkpoint.load_step = {step}, but {folder} has steps {sorted(own)}.")
        if not (own[step] / ".metadata").is_file():
            raise UsageError(f"{own[step]} is the export of a finished run. Use a new job.dump_folder.")
        return Origin(SavedState(own[step]), weights_only=step == 0, foreign=False)
    if checkpoint.load_step != -1:
        raise UsageError(f"checkpoint.load_step = {checkpoint.load_step}, but {folder} has no checkpoint.")
    if not checkpoint.initial_load_path:
        return None
    path = Path(checkpoint.initial_load_path)
    wanted = "*.safetensors" if checkpoint.initial_load_in_hf else ".metadata"
    if not any(path.glob(wanted)):
        raise UsageError(
            f"checkpoint.initial_load_path = {str(path)!r} is not a complete checkpoint: it has no {wanted}. "
            "Name a folder such as RUN/checkpoint/step-1000."
        )
    if checkpoint.initial_load_in_hf:
        return None
    return Origin(SavedState(path), weights_only=checkpoint.initial_load_model_only, foreign=True)


def remove_unfinished_saves(folder: Path) -> None:
    """Delete what a killed save left. TorchTitan would count it as a checkpoint, and skip the initial load."""
    complete = set(saved_steps(folder).values())
    for path in folder.glob("step-*"):
        is_dcp = path.is_dir() and all(file.suffix in (".distcp", ".tmp") for file in path.iterdir())
        if path not in complete and is_dcp:
            shutil.rmtree(path)
    with suppress(OSError):  # unless it is absent, a link or a mount, or holds anything else
        folder.rmdir()
