"""Process groups and barriers that behave the same on GPUs and on CPUs."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchtitan_tst.errors import UsageError

T = TypeVar("T")


def barrier() -> None:
    """Wait for all ranks. Left to itself, NCCL guesses a rank's GPU from its global number, and can hang."""
    on_gpu = "nccl" in dist.get_backend()
    dist.barrier(device_ids=[torch.cuda.current_device()] if on_gpu else None)  # noqa: TID251


def on_first_rank(work: Callable[[], T]) -> T:
    """Do something once, while all ranks wait. Each gets its result, or its `UsageError`."""
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [work()]
        except UsageError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], UsageError):
        raise outcome[0]
    return outcome[0]


def group_like(
    group: dist.ProcessGroup, timeout: timedelta | None, backend: str | None = None
) -> dist.ProcessGroup:
    """A new group of the same ranks, whose collectives do not queue behind this one's. All of them call it."""
    own = dist.get_backend(group)
    ranks = dist.get_process_group_ranks(group)
    chosen = own if own == "fake" or backend is None else backend  # a fake group's other ranks do not exist
    return dist.new_group(ranks, timeout, chosen, use_local_synchronization=True)


def cpu_group_like(group: dist.ProcessGroup | None, timeout: timedelta | None) -> dist.ProcessGroup | None:
    """`group_like`, for tensors on the CPU. None stands for a group of one."""
    try:
        return None if group is None else group_like(group, timeout, "gloo")
    except RuntimeError as error:
        raise UsageError(
            "The ranks cannot reach each other's CPUs over gloo. Set GLOO_SOCKET_IFNAME to the network interface "
            f"that joins the machines, such as eth0. Gloo said: {str(error).splitlines()[0]}"
        ) from error
