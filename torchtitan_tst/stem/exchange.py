"""Move rows between the ranks that hold their columns and the ranks whose tokens need them.

Each rank holds some columns of every row, so the load is even however skewed the tokens are. A microbatch's ids
are made distinct once, for all layers, and only those rows travel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchtitan_tst.stem.groups import Groups, sum_groups

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """The ranks that share the tables. None stands for a group of one."""

    shards: dist.ProcessGroup | None = None  # split the columns, and read different text
    replicas: dist.ProcessGroup | None = None  # hold the same columns, and read different text
    tensor: dist.ProcessGroup | None = None  # split the feed-forward itself, and read the same text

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


def from_all(value: T, group: dist.ProcessGroup | None) -> list[T]:
    gathered = [value] * _size(group)
    if group is not None:
        dist.all_gather_object(gathered, value, group)
    return gathered


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Route:
    """One microbatch's exchange. `wanted[r]` are the places, in the step's rows, of rank `r`'s distinct ids."""

    def __init__(
        self, wanted: Sequence[np.ndarray], layout: Layout, width: int, device: torch.device, training: bool
    ) -> None:
        self.group, self.used, self.held = layout.shards, layout.used_width(width), len(layout.columns(width))
        self.padded = -(-self.used // len(wanted))  # the last ranks may hold fewer columns
        self.counts = [len(places) for places in wanted]
        self.mine = [self.counts[_rank(self.group)]] * len(wanted)
        places = np.concatenate(wanted)
        self.places = to_device(places, device)
        if training and self.group is not None:
            present = np.bincount(places) > 0
            self.distinct = to_device(np.flatnonzero(present), device)
            labels = to_device((present.cumsum() - 1)[places, None], device)
            self.senders = Groups.of(labels, len(self.distinct))

    def fetch(self, served: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
        """Start sending rows. The result waits for this rank's, `(distinct ids, used width)`."""
        outgoing = served.index_select(0, self.places).to(dtype)
        if self.group is None:
            return lambda: outgoing
        incoming, work = self._all_to_all(_pad(outgoing, self.padded), self.counts, self.mine)

        def wait() -> Tensor:
            work.wait()
            by_rank = incoming.view(len(self.mine), -1, self.padded)
            return by_rank.transpose(0, 1).flatten(1)[:, : self.used].contiguous()

        return wait

    def send_back(self, grad: Tensor, total: Tensor) -> Callable[[], object]:
        """Start returning the rows' gradient. The result waits, and adds what arrived to `total`."""
        if self.group is None:
            return lambda: total.index_add_(0, self.places, grad.to(total.dtype))
        ranks = len(self.mine)
        by_rank = _pad(grad, ranks * self.padded).view(-1, ranks, self.padded).transpose(0, 1)
        incoming, work = self._all_to_all(by_rank.flatten(0, 1).contiguous(), self.mine, self.counts)

        def wait() -> None:
            work.wait()
            sums = sum_groups(incoming, *self.senders, 1.0, total.dtype)
            total.index_add_(0, self.distinct, sums[:, : self.held])

        return wait

    def _all_to_all(self, outgoing: Tensor, sent: list[int], received: list[int]) -> tuple[Tensor, Any]:
        incoming = outgoing.new_empty(sum(received), self.padded)
        return incoming, dist.all_to_all_single(incoming, outgoing, received, sent, self.group, async_op=True)


def _pad(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[1] == width else F.pad(rows, (0, width - rows.shape[1]))
