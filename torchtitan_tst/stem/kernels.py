"""Triton twins of the operations in `feed_forward.py`, `groups.py` and `adamw.py`.

A program handles one block of columns of one row. Offsets are 64-bit, as a table can pass 2³¹ elements.
"""

import math

import torch
import triton
import triton.language as tl

from torchtitan_tst.stem import idle

MAX_BLOCK = 1024
GROUP_BLOCK = 256  # narrower, so that a frequent token's many rows spread over more programs
GROUP_TILE = 8
READ_BLOCK = 512  # a wider one spills registers on sm_100

DECAY = tl.constexpr(idle.DECAY)
FIRST_MOMENT = tl.constexpr(idle.FIRST_MOMENT)
SECOND_MOMENT = tl.constexpr(idle.SECOND_MOMENT)
NODES = tl.constexpr(idle.NODES)


@triton.jit
def _my_block(width, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64), columns, columns < width


@triton.jit
def _operands(
    gate, up, rows, slots, position, columns, inside, width, SLOTS: tl.constexpr, BAG: tl.constexpr
):
    row = tl.zeros(columns.shape, tl.float32)
    for slot in range(SLOTS):
        index = tl.load(slots + position * SLOTS + slot)
        row += tl.load(rows + index * width + columns, mask=inside, other=0.0).to(tl.float32)
    activated = row / BAG
    factor = activated
    here = position * width + columns
    if gate is not None:
        activated = tl.load(gate + here, mask=inside, other=0.0).to(tl.float32)
    if up is not None:
        projected = tl.load(up + here, mask=inside, other=0.0).to(tl.float32)
        if gate is None:
            factor = projected
        else:
            factor += projected
    return activated, factor


@triton.jit
def gate_forward_kernel(
    gate, up, rows, slots, out, width, SLOTS: tl.constexpr, BAG: tl.constexpr, BLOCK: tl.constexpr
):
    """Store `SiLU(activated) * factor` for one block of a position's columns, from its bag's mean row."""
    position, columns, inside = _my_block(width, BLOCK)
    activated, factor = _operands(gate, up, rows, slots, position, columns, inside, width, SLOTS, BAG)
    tl.store(out + position * width + columns, activated * tl.sigmoid(activated) * factor, mask=inside)


@triton.jit
def gate_backward_kernel(
    gate,
    up,
    rows,
    slots,
    grad,
    of_activated,
    of_factor,
    width,
    SLOTS: tl.constexpr,
    BAG: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Store the gradients of the SiLU's input and of its factor, for one block of a position's columns."""
    position, columns, inside = _my_block(width, BLOCK)
    activated, factor = _operands(gate, up, rows, slots, position, columns, inside, width, SLOTS, BAG)
    here = position * width + columns
    incoming = tl.load(grad + here, mask=inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(activated)
    tl.store(of_activated + here, incoming * factor * sigmoid * (1 + activated * (1 - sigmoid)), mask=inside)
    tl.store(of_factor + here, incoming * activated * sigmoid, mask=inside)


@triton.jit
def sum_groups_kernel(values, members, starts, out, scale, width, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """Sum one block of columns over a group's members in fp32, and store it times `scale`."""
    group, columns, inside = _my_block(width, BLOCK)
    start, end = tl.load(starts + group), tl.load(starts + group + 1)
    sums = tl.zeros((TILE, BLOCK), tl.float32)
    while start < end:
        picks = start + tl.arange(0, TILE)
        member = tl.load(members + picks, mask=picks < end, other=0)
        mask = (picks < end)[:, None] & inside[None, :]
        sums += tl.load(values + member[:, None] * width + columns[None, :], mask=mask, other=0.0).to(
            tl.float32
        )
        start += TILE
    tl.store(out + group * width + columns, tl.sum(sums, 0) * scale, mask=inside)


@triton.jit
def read_kernel(
    weight, exp_avg, exp_avg_sq, ids, coefficients, out, width, TERMS: tl.constexpr, BLOCK: tl.constexpr
):
    """Store one block of a row in `out`, with the drift and weight decay of its idle steps applied."""
    row, columns, inside = _my_block(width, BLOCK)
    stored = tl.load(ids + row) * width + columns
    terms = coefficients + row * (NODES + 2 * TERMS)
    moving = tl.zeros((), tl.float32)
    for node in tl.static_range(TERMS):
        moving += tl.load(terms + NODES + node)
    value = tl.load(weight + stored, mask=inside, other=0.0)
    if moving > 0:
        root = tl.sqrt(tl.load(exp_avg_sq + stored, mask=inside, other=0.0))
        drift = tl.zeros((BLOCK,), tl.float32)
        for node in tl.static_range(TERMS):
            drift += tl.load(terms + NODES + node) / (root + tl.load(terms + NODES + TERMS + node))
        value -= tl.load(exp_avg + stored, mask=inside, other=0.0) * drift
    tl.store(out + row * width + columns, value * tl.load(terms + DECAY), mask=inside)


@triton.jit
def update_kernel(
    weight,
    exp_avg,
    exp_avg_sq,
    ids,
    coefficients,
    rows,
    grad,
    divisor,
    keep,
    step_size,
    blend1,
    blend2,
    unbias2,
    eps,
    width,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fade one block of a row's moments over its idle steps, then apply one AdamW step in place."""
    row, columns, inside = _my_block(width, BLOCK)
    stored, here = tl.load(ids + row) * width + columns, row * width + columns
    terms = coefficients + row * (NODES + 2 * TERMS)
    g = tl.load(grad + here, mask=inside, other=0.0) / tl.load(divisor)
    mean = tl.load(exp_avg + stored, mask=inside, other=0.0) * tl.load(terms + FIRST_MOMENT)
    square = tl.load(exp_avg_sq + stored, mask=inside, other=0.0) * tl.load(terms + SECOND_MOMENT)
    mean += blend1 * (g - mean)
    square += blend2 * (g * g - square)
    value = tl.load(rows + here, mask=inside, other=0.0) * keep
    tl.store(weight + stored, value - step_size * mean / (tl.sqrt(square) * unbias2 + eps), mask=inside)
    tl.store(exp_avg + stored, mean, mask=inside)
    tl.store(exp_avg_sq + stored, square, mask=inside)


def _launch(kernel, like, *args, max_block=MAX_BLOCK, **constants):
    """Run a kernel over the rows and column blocks of `like`."""
    rows, width = like.shape
    if like.numel():
        block = min(max_block, triton.next_power_of_2(width))
        with torch.cuda.device_of(like):
            kernel[rows, triton.cdiv(width, block)](*args, width, **constants, BLOCK=block)


def _bag(slots, rows_per_token):
    return {"SLOTS": slots.shape[1], "BAG": slots.shape[1] // rows_per_token}


def gate_forward(gate, up, rows, slots, dtype, rows_per_token=1):
    """`formula.gated` on each bag's mean row, for `slots: (positions, bag)`. Returns `(positions, ffn)`."""
    out = rows.new_empty(len(slots), rows.shape[1], dtype=dtype)
    _launch(gate_forward_kernel, out, gate, up, rows, slots.contiguous(), out, **_bag(slots, rows_per_token))
    return out


def gate_backward(grad, gate, up, rows, slots, rows_per_token=1):
    """The gradients of the SiLU's input and of its factor, given the gradient of `gate_forward`'s output."""
    grads = torch.empty_like(grad), torch.empty_like(grad)
    _launch(
        gate_backward_kernel,
        grad,
        gate,
        up,
        rows,
        slots.contiguous(),
        grad,
        *grads,
        **_bag(slots, rows_per_token),
    )
    return grads


def sum_groups(values, members, starts, scale, dtype):
    """For each group `g`, `scale` times the sum of `values[members[starts[g] : starts[g + 1]]]`."""
    out = values.new_empty(len(starts) - 1, values.shape[1], dtype=dtype)
    _launch(
        sum_groups_kernel, out, values, members, starts, out, scale, max_block=GROUP_BLOCK, TILE=GROUP_TILE
    )
    return out


def _terms(coefficients):
    return (coefficients.shape[1] - idle.NODES) // 2


def read(table, ids, coefficients, out):
    """Fill `out` with the table's rows at `ids`, brought up to date over their idle steps. The table is unchanged."""
    _launch(
        read_kernel, out, *table, ids, coefficients, out, max_block=READ_BLOCK, TERMS=_terms(coefficients)
    )


def update(table, ids, coefficients, rows, grad, divisor, how):
    """Apply one AdamW step in place to the rows at `ids`, from their current values `rows` and `grad / divisor`."""
    beta1, beta2 = how.betas
    keep, step_size = 1.0 - how.lr * how.weight_decay, how.lr / (1 - beta1**how.step)
    scalars = keep, step_size, 1.0 - beta1, 1.0 - beta2, 1 / math.sqrt(1 - beta2**how.step), how.eps
    _launch(
        update_kernel,
        rows,
        *table,
        ids,
        coefficients,
        rows,
        grad,
        divisor,
        *scalars,
        TERMS=_terms(coefficients),
    )
