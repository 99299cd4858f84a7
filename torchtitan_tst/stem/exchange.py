"""Move rows between the ranks that hold their columns and the ranks whose tokens need them.

Each rank holds some columns of every row, so the load is even however skewed the tokens are. A microbatch's ids
are made distinct once, for all layers, and only those rows travel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchtitan_tst.devices import large_empty
from torchtitan_tst.stem.groups import Groups, sum_groups


@dataclass(frozen=True)
class Layout:
    """The ranks that share the tables. None stands for a group of one."""

    shards: dist.ProcessGroup | None = None  # split the columns, and read different text
    replicas: dist.ProcessGroup | None = None  # hold the same columns, and read different text
    tensor: dist.ProcessGroup | None = None  # split the feed-forward itself, and read the same text
    timeout: timedelta | None = None  # for the groups that are made from these. None: PyTorch's default

    def used_width(self, width: int) -> int:
        """The columns that this rank's feed-forward computes with."""
        return width // _size(self.tensor)

    def columns(self, width: int) -> range:
        """The columns that this rank stores: its `torch.chunk` of its tensor-parallel part."""
        used = self.used_width(width)
        each = -(-used // _size(self.shards))
        return range(width)[_rank(self.tensor) * used :][:used][_rank(self.shards) * each :][:each]


def _size(group: dist.ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def _rank(group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


@dataclass(frozen=True)
class Transfers:
    """Which of a step's rows go to which rank in one microbatch."""

    counts: list[int]  # how many rows each rank reads
    places: Tensor  # their indices in the step's rows: rank after rank, and ascending within each
    distinct: Tensor  # the same without repeats, ascending
    senders: (
        Groups | None
    )  # where each of `distinct` stands in `places`, if gradients come from several ranks


class Route:
    """One microbatch's exchange, which serves every table."""

    def __init__(self, transfers: Transfers, layout: Layout, width: int) -> None:
        self.group, self.used, self.held = layout.shards, layout.used_width(width), len(layout.columns(width))
        self.counts, ranks = transfers.counts, len(transfers.counts)
        self.padded = -(-self.used // ranks)  # the last ranks may hold fewer columns
        self.received = self.counts[_rank(self.group)]
        self.places, self.distinct, self.senders = transfers.places, transfers.distinct, transfers.senders

    def fetch(self, served: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
        """Start sending rows. The result waits for this rank's, `(distinct ids, used width)`."""
        if self.group is None and self.received == len(served):  # every row, in order
            return lambda: served.to(dtype).detach()
        chosen = large_empty(len(self.places), self.held, served.dtype, served.device)
        outgoing = torch.index_select(served, 0, self.places, out=chosen).to(dtype)
        if self.group is None:
            return lambda: outgoing
        ranks = len(self.counts)
        incoming, work = self._all_to_all(_pad(outgoing, self.padded), self.counts, [self.received] * ranks)

        def wait() -> Tensor:
            work.wait()
            by_rank = incoming.view(ranks, -1, self.padded)
            return by_rank.transpose(0, 1).flatten(1)[:, : self.used].contiguous()

        return wait

    def send_back(self, grad: Tensor) -> Tensor:
        """Return the rows' gradient to the ranks that hold them. Gives that of `distinct`, in fp32."""
        if self.group is None:
            return grad.float()
        ranks = len(self.counts)
        by_rank = _pad(grad, ranks * self.padded).view(-1, ranks, self.padded).transpose(0, 1)
        outgoing = by_rank.flatten(0, 1).contiguous()
        incoming, work = self._all_to_all(outgoing, [self.received] * ranks, self.counts)
        work.wait()
        assert self.senders is not None, "this route was planned for evaluation"
        return sum_groups(incoming, *self.senders, 1.0, torch.float32)[:, : self.held]

    def _all_to_all(self, outgoing: Tensor, sent: list[int], received: list[int]) -> tuple[Tensor, Any]:
        incoming = outgoing.new_empty(sum(received), self.padded)
        return incoming, dist.all_to_all_single(incoming, outgoing, received, sent, self.group, async_op=True)


def _pad(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[1] == width else F.pad(rows, (0, width - rows.shape[1]))
