"""Process groups and barriers that behave the same on GPUs and on CPUs."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from torchtitan_tst.errors import UsageError

logger = logging.getLogger(__name__)
KEEP_ALIVE_SECONDS = 2  # between the collectives of ranks that are waiting for one of them


def barrier() -> None:
    """Wait for all ranks. Left to itself, NCCL guesses a rank's GPU from its global number, and can hang."""
    on_gpu = "nccl" in dist.get_backend()
    dist.barrier(device_ids=[torch.cuda.current_device()] if on_gpu else None)  # noqa: TID251


def on_first_rank[T](work: Callable[[], T]) -> T:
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


def on_first_rank_without_timeout[T](work: Callable[[], T]) -> T:
    """`on_first_rank`, on a thread, for work on files that may outlast the process group's timeout."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    if dist.get_rank() == 0:
        threading.Thread(target=run, name="first-rank", daemon=True).start()
    waited = 0
    while not on_first_rank(lambda: bool(wait([outcome], KEEP_ALIVE_SECONDS).done)):
        waited += KEEP_ALIVE_SECONDS
        if waited % 60 == 0 and dist.get_rank() == 0:
            logger.warning(
                f"After {waited} s, the first rank is still finding this run's files. The others wait."
            )
    return on_first_rank(outcome.result)


def group_like(
    group: dist.ProcessGroup, timeout: timedelta | None, backend: str | None = None
) -> dist.ProcessGroup:
    """A new group of the same ranks, whose collectives do not queue behind this one's. All of them call it."""
    own = dist.get_backend(group)
    ranks = dist.get_process_group_ranks(group)
    chosen = own if own == "fake" or backend is None else backend  # a fake group's other ranks do not exist
    return cast(dist.ProcessGroup, dist.new_group(ranks, timeout, chosen, use_local_synchronization=True))


def cpu_group_like(group: dist.ProcessGroup | None, timeout: timedelta | None) -> dist.ProcessGroup | None:
    """`group_like`, for tensors on the CPU. None stands for a group of one."""
    try:
        return None if group is None else group_like(group, timeout, "gloo")
    except RuntimeError as error:
        raise UsageError(
            "The ranks cannot reach each other's CPUs over gloo. Set GLOO_SOCKET_IFNAME to the network interface "
            f"that joins the machines, such as eth0. Gloo said: {str(error).splitlines()[0]}"
        ) from error
