"""Sum the rows that share an id, in a fixed order, so that a run repeats bit for bit."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_tst.devices import uses_triton


class Groups(NamedTuple):
    """Group `g` is made of the rows `members[starts[g] : starts[g + 1]]`."""

    members: Tensor
    starts: Tensor

    @classmethod
    def of(cls, labels: Tensor, count: int) -> "Groups":
        """`labels: (rows, k)` puts each row in `k` of `count` groups."""
        ordered, order = labels.flatten().sort(stable=True)
        starts = torch.searchsorted(ordered, torch.arange(count + 1, device=labels.device))
        return cls(order // labels.shape[1], starts)


@torch.library.custom_op("torchtitan_tst::sum_groups", mutates_args=())
def sum_groups(values: Tensor, members: Tensor, starts: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """`(rows, width)` → `(groups, width)`, summed in fp32 or better."""
    if uses_triton(values):
        from torchtitan_tst.stem import kernels

        return kernels.sum_groups(values.contiguous(), members, starts, scale, dtype)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    sums = F.embedding_bag(members, values, starts, mode="sum", include_last_offset=True)
    return (sums if scale == 1 else sums.mul_(scale)).to(dtype)


@sum_groups.register_fake
def _(values: Tensor, members: Tensor, starts: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return values.new_empty(starts.shape[0] - 1, values.shape[1], dtype=dtype)
