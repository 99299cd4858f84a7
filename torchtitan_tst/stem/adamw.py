"""Read and update chosen rows of a table, as if dense AdamW had run on all of them at every step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan_tst.devices import uses_triton
from torchtitan_tst.stem.idle import DECAY, FIRST_MOMENT, NODES, SECOND_MOMENT
from torchtitan_tst.torch_internals import fused_adamw_

BLOCK = 1 << 18  # elements handled together on a CPU, so that the passes over them stay in cache


class Table(NamedTuple):
    """Each is `(vocab, columns)` in fp32, and each row is as its last update left it."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


@dataclass(frozen=True)
class Update:
    """The AdamW settings of one optimizer step. `step` counts from 1, for the bias correction."""

    step: int
    lr: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float


def read(table: Table, ids: Tensor, coefficients: Tensor, out: Tensor) -> None:
    """Write the rows' present values to `out`. The table is left alone, so reading never changes a run."""
    if not out.numel():
        return
    if uses_triton(out):
        from torchtitan_tst.stem import kernels

        return kernels.read(table, ids, coefficients, out)
    for block, (mean, root, drift, denominator) in _blocks(out, 4):
        rows, terms = out[block], coefficients[block]
        torch.index_select(table.weight, 0, ids[block], out=rows)
        weights, offsets = terms[:, NODES:, None].chunk(2, dim=1)
        used = weights.any(0).flatten().nonzero().flatten().tolist()
        if not used:  # none of these rows has moved, so none has decayed
            continue
        torch.index_select(table.exp_avg, 0, ids[block], out=mean)
        torch.index_select(table.exp_avg_sq, 0, ids[block], out=root).sqrt_()
        drift.zero_()
        for node in used:
            drift.addcdiv_(weights[:, node], torch.add(root, offsets[:, node], out=denominator))
        rows.addcmul_(mean, drift, value=-1).mul_(terms[:, DECAY, None])


def update(
    table: Table, ids: Tensor, coefficients: Tensor, rows: Tensor, grad: Tensor, divisor: Tensor, how: Update
) -> None:
    """One AdamW step on `grad / divisor`, from the `rows` that `read` gave. Overwrites `rows` and `grad`."""
    if not rows.numel():
        return
    if uses_triton(rows):
        from torchtitan_tst.stem import kernels

        return kernels.update(table, ids, coefficients, rows, grad, divisor, how)
    for block, (mean, square) in _blocks(rows, 2):
        chosen, terms = ids[block], coefficients[block]
        torch.index_select(table.exp_avg, 0, chosen, out=mean).mul_(terms[:, FIRST_MOMENT, None])
        torch.index_select(table.exp_avg_sq, 0, chosen, out=square).mul_(terms[:, SECOND_MOMENT, None])
        update_in_place(Table(rows[block], mean, square), grad[block], divisor, how)
        for stored, new in zip(table, (rows[block], mean, square), strict=True):
            stored.index_copy_(0, chosen, new)


def update_in_place(table: Table, grad: Tensor, divisor: Tensor, how: Update) -> None:
    """Plain AdamW on `grad / divisor`, for rows on a CPU that are all up to date. Overwrites `grad`."""
    fused_adamw_(
        [table.weight],
        [grad],
        [table.exp_avg],
        [table.exp_avg_sq],
        [],
        [torch.tensor(float(how.step))],
        lr=how.lr,
        beta1=how.betas[0],
        beta2=how.betas[1],
        weight_decay=how.weight_decay,
        eps=how.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )


def _blocks(rows: Tensor, buffers: int) -> Iterator[tuple[slice, Tensor]]:
    size = min(len(rows), max(1, BLOCK * torch.get_num_threads() // (2 * rows.shape[1])))
    scratch = rows.new_empty(buffers, size, rows.shape[1])
    for start in range(0, len(rows), size):
        yield slice(start, start + size), scratch[:, : len(rows) - start]
