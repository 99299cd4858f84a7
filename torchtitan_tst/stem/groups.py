"""Sum the rows that share an id, in a fixed order, so that a run repeats bit for bit."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_tst.devices import large_empty, uses_triton

BLOCK = 1 << 19  # elements of the result that a CPU sums together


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
    out = large_empty(len(starts) - 1, values.shape[1], dtype, values.device)
    # A block at a time: one large result of PyTorch's would spend most of its time in page faults.
    size = max(1, BLOCK // max(1, values.shape[1]))
    for first in range(0, len(out), size):
        bounds = starts[first : first + size + 1]
        chosen = members[int(bounds[0]) : int(bounds[-1])]
        sums = F.embedding_bag(chosen, values, bounds - bounds[0], mode="sum", include_last_offset=True)
        torch.mul(sums, scale, out=out[first : first + size])
    return out


@sum_groups.register_fake
def _(values: Tensor, members: Tensor, starts: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return values.new_empty(starts.shape[0] - 1, values.shape[1], dtype=dtype)
