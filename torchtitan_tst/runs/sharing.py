"""Check that all machines of a run see the same checkpoint folder."""

import os
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import torch
import torch.distributed as dist

from torchtitan_tst.collectives import on_first_rank
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs import lock

SHARING_SECONDS = 3  # for another machine to see a new file
NFS_SHARING_SECONDS = 90  # NFS remembers for up to a minute that a name was not there
NO_RANK = -1


def check_sharing(where: Path, device: torch.device) -> None:
    """Otherwise each machine would save only its own part of a checkpoint, and none could be loaded."""

    def leave_a_file() -> str:
        where.mkdir(parents=True, exist_ok=True)
        (where / (name := f".shared-{uuid4().hex}")).touch()
        return name

    name, on_nfs = on_first_rank(leave_a_file), lock.mount_of(where.resolve())[0].startswith("nfs")
    deadline = time.monotonic() + (NFS_SHARING_SECONDS if on_nfs else SHARING_SECONDS)
    while not (seen := _is_there(where.absolute() / name)) and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = torch.tensor(NO_RANK if seen else dist.get_rank(), device=device)
    dist.all_reduce(blind, dist.ReduceOp.MAX)
    rank = int(blind)
    on_first_rank((where / name).unlink)
    if rank != NO_RANK:
        raise UsageError(
            f"{where} is not shared: rank {rank} does not see what rank 0 writes there, so no checkpoint could be "
            "loaded. Put job.dump_folder on a file system that all machines mount."
        )


def _is_there(path: Path) -> bool:
    for folder in reversed(path.parents):  # opening a folder makes NFS check what it remembers of it
        with suppress(OSError), os.scandir(folder):
            pass
    return path.exists()
