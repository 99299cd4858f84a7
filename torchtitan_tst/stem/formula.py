"""What a STEM feed-forward computes between its projections. This file needs nothing but PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def operands(gate: Tensor | None, up: Tensor | None, row: Tensor) -> tuple[Tensor, Tensor]:
    """The input of the SiLU and its factor. The table's row stands in for a missing projection."""
    if gate is None:
        assert up is not None
        return row, up
    return gate, row if up is None else up + row


def gated(gate: Tensor | None, up: Tensor | None, row: Tensor) -> Tensor:
    """`SiLU(gate) * up`, where the table's row replaces a projection that is None, or else is added to `up`."""
    activated, factor = operands(gate, up, row)
    return F.silu(activated) * factor
