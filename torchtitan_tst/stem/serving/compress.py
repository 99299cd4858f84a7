"""Make a trained table smaller: 8 bits a value, and one shared row for rare tokens."""

import torch
from torch import Tensor

BLOCK = 4096  # rows at a time, so that no temporary is as large as a table


def quantize(table: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values and a `(rows, 1)` scale. bf16 holds the scale exactly, so loading in it adds no error."""
    values, scale = torch.empty(table.shape, dtype=torch.int8), torch.empty(len(table), 1)
    for rows, rounded, steps in zip(table.split(BLOCK), values.split(BLOCK), scale.split(BLOCK), strict=True):
        largest = rows.float().abs().amax(1, keepdim=True)
        steps.copy_((largest / 127).clamp(min=torch.finfo().tiny).bfloat16())
        rounded.copy_((rows / steps).round().clamp(-127, 127))
    return values, scale


def rows_by_frequency(counts: Tensor, rows: int) -> Tensor:
    """Each token's row: the `rows - 1` most frequent have their own, and the others share the last."""
    return counts.argsort(descending=True, stable=True).argsort().clamp(max=rows - 1)


def share_rows(table: Tensor, row_of_token: Tensor, counts: Tensor) -> Tensor:
    """The shared row is its tokens' mean by frequency, which is the least squared error on real text."""
    last = int(row_of_token.max())
    weights = (counts + 1.0) * (row_of_token == last)
    shared = table[row_of_token.argsort(stable=True)[: last + 1]]
    shared[last] = (weights / weights.sum()).to(table.dtype) @ table
    return shared
