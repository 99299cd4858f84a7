"""Apply a function to whole matrices that are sharded over ranks: to each once, with the work spread evenly.

Every parameter is seen as a stack of matrices, of which a rank holds a box: some matrices, rows and columns. That
covers FSDP, replicas, and tensor and expert parallelism alike. Each matrix has an owner among the ranks that hold a
part of it. One all-to-all brings the parts to the owners, and another takes the results to all that hold them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_tst.torch_internals import copy_all_, shard_bounds

AT_ONCE = 2**26  # elements in one call of the function, which bounds its temporary tensors

Shape = tuple[int, int]


class Box(NamedTuple):
    """A part of a stack of matrices."""

    matrices: range
    rows: range
    columns: range


@dataclass(frozen=True)
class Part:
    """What one rank holds of some matrices that have one owner. The owner keeps those of a shape in one batch."""

    parameter: int
    holder: int
    owner: int
    is_sent: bool  # of several replicas, only one sends its copy to the owner
    in_shard: slice  # of the holder's stack
    shape: Shape
    in_batch: tuple[slice, slice, slice]


def assign(shapes: Sequence[Shape], boxes: Sequence[Sequence[Box]]) -> Iterator[Part]:
    """Give the costliest matrices out first, each to the least busy rank. `boxes[parameter][rank]` is what it holds."""
    costs = [max(shape) * min(shape) ** 2 for shape in shapes]
    load: Counter[int] = Counter()
    batch_sizes: Counter[tuple[int, Shape]] = Counter()
    for parameter in sorted(range(len(shapes)), key=lambda number: -costs[number]):
        shape, held = shapes[parameter], boxes[parameter]
        holders_of = defaultdict(list)
        for rank, box in enumerate(held):
            if all(box):
                holders_of[box.matrices].append(rank)
        for stack, holders in holders_of.items():
            each = math.ceil(len(stack) / len(holders))
            for first in range(0, len(stack), each):
                count, owner = min(each, len(stack) - first), min(holders, key=load.__getitem__)
                place = batch_sizes[owner, shape]
                load[owner] += count * costs[parameter]
                batch_sizes[owner, shape] += count
                sent = set()
                for holder in sorted(
                    holders, key=lambda rank: abs(rank - owner)
                ):  # the nearest replica sends
                    _, rows, columns = box = held[holder]
                    in_batch = slice(place, place + count), _as_slice(rows), _as_slice(columns)
                    yield Part(
                        parameter,
                        holder,
                        owner,
                        box not in sent,
                        slice(first, first + count),
                        shape,
                        in_batch,
                    )
                    sent.add(box)


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


class WholeMatrices:
    """The exchange for these parameters, which all ranks of `group` have, in this order. None is a group of one."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        group: dist.ProcessGroup | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Matrices travel, and are worked on, in `dtype` on `device`."""
        self.group, self.device, self.dtype = group, device, dtype
        self.rank = 0 if group is None else group.rank()
        shapes = [(parameter.shape[-2], parameter.shape[-1]) for parameter in parameters]
        parts = list(assign(shapes, self._gather_boxes(parameters)))
        sent = sum(math.prod(cut.stop - cut.start for cut in part.in_batch) for part in parts if part.is_sent)
        is_fake = (
            group is not None and dist.get_backend(group) == "fake"
        )  # all its ranks give this one's shards
        if not is_fake and sent != sum(parameter.numel() for parameter in parameters):
            raise ValueError("group must hold every rank that has a shard of these parameters")
        # Each list is in the order of its all-to-all's buffer.
        self.held = sorted((part for part in parts if part.holder == self.rank), key=lambda part: part.owner)
        self.owned = sorted((part for part in parts if part.owner == self.rank), key=lambda part: part.holder)

    def apply_(self, function: Callable[[Tensor], Tensor], shards: Mapping[int, Tensor]) -> None:
        """Overwrite each shard with its part of `function`, which gets and gives `(count, rows, columns)`.

        `shards` are by the number of their parameter, and shaped as this rank's part of it.
        """
        held = [
            (part, _in_shard(part, shards[part.parameter])) for part in self.held if part.parameter in shards
        ]
        owned = [part for part in self.owned if part.parameter in shards]
        counts: Counter[Shape] = Counter()
        for part in owned:
            counts[part.shape] = max(counts[part.shape], part.in_batch[0].stop)
        batches = {shape: self._empty(count, *shape) for shape, count in counts.items()}
        self._move(
            [(part.owner, view) for part, view in held if part.is_sent],
            [(part.holder, batches[part.shape][part.in_batch]) for part in owned if part.is_sent],
        )
        for shape, batch in batches.items():
            for some in batch.split(max(1, AT_ONCE // math.prod(shape))):
                some.copy_(function(some))
        self._move(
            [(part.holder, batches[part.shape][part.in_batch]) for part in owned],
            [(part.owner, view) for part, view in held],
        )

    def _move(self, sources: list[tuple[int, Tensor]], targets: list[tuple[int, Tensor]]) -> None:
        """Send each source to its rank, and fill each target from its rank."""
        copy_all_(*([view for rank, view in side if rank == self.rank] for side in (targets, sources)))
        if self.group is None:
            return
        sent, sent_views, sent_sizes = self._buffer(sources)
        received, received_views, received_sizes = self._buffer(targets)
        copy_all_(sent_views, [view for rank, view in sources if rank != self.rank])
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self.group)
        copy_all_([view for rank, view in targets if rank != self.rank], received_views)

    def _buffer(self, side: list[tuple[int, Tensor]]) -> tuple[Tensor, list[Tensor], list[int]]:
        """A flat buffer for what travels, a view of it for each tensor, and its elements for each rank."""
        assert self.group is not None
        sizes, travelling = [0] * self.group.size(), []
        for rank, view in side:
            if rank != self.rank:
                sizes[rank] += view.numel()
                travelling.append(view)
        flat = self._empty(sum(sizes))
        pieces = flat.split([view.numel() for view in travelling])
        return flat, [piece.view_as(view) for piece, view in zip(pieces, travelling, strict=True)], sizes

    def _empty(self, *size: int) -> Tensor:
        return torch.empty(size, dtype=self.dtype, device=self.device)

    def _gather_boxes(self, parameters: Sequence[Tensor]) -> list[list[Box]]:
        bounds = torch.tensor([[(0, 1), *shard_bounds(parameter)][-3:] for parameter in parameters])
        by_rank = [bounds]
        if self.group is not None:
            by_rank = [bounds.to(self.device, copy=True) for _ in range(self.group.size())]
            dist.all_gather(by_rank, bounds.to(self.device), self.group)
        return [
            [Box(*(range(*pair) for pair in box)) for box in boxes]
            for boxes in torch.stack([each.cpu() for each in by_rank], dim=1).tolist()
        ]


def _in_shard(part: Part, shard: Tensor) -> Tensor:
    return shard[None] if shard.ndim == 2 else shard[part.in_shard]
