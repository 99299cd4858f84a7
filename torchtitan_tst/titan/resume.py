"""Find the checkpoint that a run will continue from, and read small values out of it.

TorchTitan restores a checkpoint last, once everything is built. Looking first lets a run know its step,
and refuse a resume that would go wrong, before any weights are allocated.
"""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import STORAGE_TYPES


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
