"""The STEM feed-forward: lookup, bag mean and gating as one operation, forward and backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan_tst.devices import uses_triton
from torchtitan_tst.stem import formula
from torchtitan_tst.stem.groups import sum_groups
from torchtitan_tst.superposition.bags import bag_embedding


class Lookup(NamedTuple):
    """One layer's rows for one microbatch."""

    rows: Tensor  # (distinct ids, ffn)
    slots: Tensor  # (positions, bag): each token's index in rows
    members: Tensor  # with starts, the positions that read each row, as in Groups
    starts: Tensor
    rows_per_token: int = (
        1  # 2 with bigram rows. Slots then has twice the columns, and a token's rows are summed
    )


class StemFeedForward(nn.Module):
    """`w2(SiLU(w1(x)) ⊙ w3(x))`, where the table takes the place of `w1` or `w3`, or is added to `w3`."""

    def __init__(self, w1: nn.Module, w2: nn.Module, w3: nn.Module, mode: str) -> None:
        super().__init__()
        self.w1 = None if mode == "gate" else w1
        self.w2 = w2
        self.w3 = None if mode == "up" else w3

    def forward(self, x: Tensor, *, lookup: Lookup) -> Tensor:
        """Apply the feed-forward to `x: (..., dim)`, with the table's rows for its positions in `lookup`."""
        gate, up = (None if w is None else w(x).flatten(0, -2) for w in (self.w1, self.w3))
        return self.w2(gated_lookup(gate, up, *lookup).unflatten(0, x.shape[:-1]))


@torch.library.custom_op("torchtitan_tst::gated_lookup", mutates_args=())
def gated_lookup(
    gate: Tensor | None,
    up: Tensor | None,
    rows: Tensor,
    slots: Tensor,
    members: Tensor,
    starts: Tensor,
    rows_per_token: int = 1,
) -> Tensor:
    """`formula.gated` on each bag's mean row. That mean is never kept: backward looks it up again."""
    out_dtype = _projection(gate, up).dtype
    if uses_triton(rows):
        from torchtitan_tst.stem import kernels

        return kernels.gate_forward(
            _contiguous(gate), _contiguous(up), rows.contiguous(), slots, out_dtype, rows_per_token
        )
    return formula.gated(_widened(gate), _widened(up), _mean_row(rows, slots, rows_per_token)).to(out_dtype)


@gated_lookup.register_fake
def _(gate: Tensor | None, up: Tensor | None, *rest: Any) -> Tensor:
    return torch.empty_like(_projection(gate, up), memory_format=torch.contiguous_format)


@torch.library.custom_op("torchtitan_tst::gated_lookup_backward", mutates_args=())
def _operand_gradients(
    grad: Tensor, gate: Tensor | None, up: Tensor | None, rows: Tensor, slots: Tensor, rows_per_token: int
) -> tuple[Tensor, Tensor]:
    grad = grad.contiguous()
    if uses_triton(rows):
        from torchtitan_tst.stem import kernels

        return kernels.gate_backward(
            grad, _contiguous(gate), _contiguous(up), rows.contiguous(), slots, rows_per_token
        )
    activated, factor = formula.operands(_widened(gate), _widened(up), _mean_row(rows, slots, rows_per_token))
    of_activated = grad * factor
    torch.ops.aten.silu_backward(of_activated, activated, grad_input=of_activated)
    return of_activated.to(grad.dtype), nn.functional.silu(activated).mul_(grad).to(grad.dtype)


@_operand_gradients.register_fake
def _(grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return grad.new_empty(grad.shape), grad.new_empty(grad.shape)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    gate, up, rows, slots, members, starts = ctx.saved_tensors
    of_activated, of_factor = _operand_gradients(grad, gate, up, rows, slots, ctx.rows_per_token)
    of_means = of_activated if gate is None else of_factor
    of_rows = sum_groups(of_means, members, starts, ctx.rows_per_token / int(slots.shape[1]), rows.dtype)
    return (
        None if gate is None else of_activated,
        None if up is None else of_factor,
        of_rows,
        *[None] * 4,
    )


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.rows_per_token = inputs
    ctx.save_for_backward(*tensors)


gated_lookup.register_autograd(_backward, setup_context=_save_inputs)


def _mean_row(rows: Tensor, slots: Tensor, rows_per_token: int) -> Tensor:
    mean = bag_embedding(slots, _widened(rows))
    return mean if rows_per_token == 1 else mean.mul_(rows_per_token)


def _projection(gate: Tensor | None, up: Tensor | None) -> Any:
    return up if gate is None else gate


def _widened(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
