"""A table optimizer that keeps one number a row, where AdamW keeps two for each element.

It is AdamW without momentum, and with one second moment for a whole row: that of its gradient's mean square.

    v   ← β₂·v + (1 − β₂)·mean(grad²)
    row ← (1 − lr·weight_decay)·row − lr·grad / (√(v / (1 − β₂ᵗ)) + eps)

A row without a gradient only decays, and its `v` fades. The functions match those of `adamw.py`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan_tst.stem.adamw import Update
from torchtitan_tst.stem.idle import DECAY, SECOND_MOMENT


class Table(NamedTuple):
    """Both are in fp32, and each row is as its last update left it."""

    weight: Tensor  # (vocab, columns)
    row_exp_avg_sq: Tensor  # (vocab, 1), over the columns of all ranks


def read(table: Table, ids: Tensor, coefficients: Tensor, out: Tensor) -> None:
    """Write the rows' present values to `out`. The table is left alone."""
    torch.index_select(table.weight, 0, ids, out=out).mul_(coefficients[:, DECAY, None])


def update(
    table: Table,
    ids: Tensor,
    coefficients: Tensor,
    rows: Tensor,
    grad: Tensor,
    divisor: Tensor,
    how: Update,
    mean_squares: Tensor,
) -> None:
    """One step on `grad / divisor`, from the `rows` that `read` gave. `mean_squares: (rows, 1)` are those of `grad`."""
    square = table.row_exp_avg_sq.index_select(0, ids).mul_(coefficients[:, SECOND_MOMENT, None])
    update_in_place(Table(rows, square), grad, divisor, how, mean_squares)
    table.weight.index_copy_(0, ids, rows)
    table.row_exp_avg_sq.index_copy_(0, ids, square)


def update_in_place(table: Table, grad: Tensor, divisor: Tensor, how: Update, mean_squares: Tensor) -> None:
    """The same, for rows that are all up to date."""
    beta2 = how.betas[1]
    square = table.row_exp_avg_sq.lerp_(mean_squares / divisor.square(), 1 - beta2)
    denominator = (square / (1 - beta2**how.step)).sqrt_().add_(how.eps).mul_(divisor)
    table.weight.mul_(1 - how.lr * how.weight_decay).addcdiv_(grad, denominator, value=-how.lr)
