"""A rank of a pretend run, in which the middle rank cannot read the data for step 3."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.lifecycle import Lifecycle

if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, rank = RunFolder(Path(sys.argv[1])), dist.get_rank()
    lifecycle = Lifecycle(
        folder, None, torch.device("cpu"), start_step=0, switch_step=0, saves=True, read_only=False
    )
    for step in range(1, 9):
        if (rank, step) == (1, 2):
            lifecycle.fail_after_saving(UsageError("Cannot read a.bin."))
        lifecycle.after_step(step, torch.zeros(()))
        if lifecycle.must_save(step):
            break
    try:
        lifecycle.close(step)
    except UsageError as error:
        (folder.path / f"rank{rank}").write_text(str(error))
    dist.destroy_process_group()
