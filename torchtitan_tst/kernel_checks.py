"""Compare the Triton kernels with their PyTorch twins, on the GPU and at the sizes that are about to use them.

Each comparison calls one function twice: on the device, where it launches a kernel, and on the CPU in float64,
where it runs in plain PyTorch. The inputs are a few rows, so the cost is that of compiling the kernels, and the
run then reuses those.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchtitan_tst.devices import uses_triton
from torchtitan_tst.errors import UsageError
from torchtitan_tst.stem import adamw
from torchtitan_tst.stem.feed_forward import gated_lookup
from torchtitan_tst.stem.groups import Groups, sum_groups
from torchtitan_tst.stem.idle import IdleSteps
from torchtitan_tst.superposition import softmax
from torchtitan_tst.superposition.loss import logits_buffer

ROWS = 16
FP32_TOLERANCE = 1e-4  # a GPU's exponential, root and division are approximate

Operation = Callable[..., Sequence[Tensor]]


def check_head(
    vocab: int, bags: Iterable[int], dtype: torch.dtype, device: torch.device, *, sharded: bool
) -> None:
    """The softmax kernel, for each size of a bag of targets. `vocab` is this rank's share, if `sharded`."""
    random = torch.Generator().manual_seed(0)
    for bag in bags:
        logits = torch.randn(ROWS, vocab, generator=random).mul(2).to(dtype)
        targets = torch.randint(vocab, (ROWS, bag), generator=random)
        targets[0], targets[1, -1], targets[2, 0] = vocab - 1, 0, -100  # repeated, at both ends, and masked
        shares = torch.rand(ROWS, bag, generator=random) * (targets >= 0)
        _compare("softmax", partial(_softmax, sharded), [logits, targets, shares], device)


def _softmax(sharded: bool, values: Tensor, targets: Tensor, shares: Tensor) -> Sequence[Tensor]:
    from torchtitan_tst.superposition import kernels

    backend = kernels if uses_triton(values) else softmax
    logits = logits_buffer(len(values), values.shape[1], values.dtype, values.device).copy_(values)
    whole = backend.logsumexp(logits) if sharded else None
    losses = backend.to_gradient_(logits, targets, shares, whole, z_loss=0.01)
    # The targets' gradients are so much larger than the others that they would hide an error in those.
    return losses, logits, logits.scatter(1, targets.clamp(min=0), 0)


def check_feed_forward(
    width: int,
    mode: str,
    bags: Iterable[int],
    dtype: torch.dtype,
    device: torch.device,
    rows_per_token: int = 1,
) -> None:
    """STEM's lookup and gating, forward and backward, for each size of a bag of inputs."""
    random = torch.Generator().manual_seed(0)
    for bag in bags:
        gate, up, rows, grad = torch.randn(4, ROWS, width, generator=random).to(dtype)
        slots = torch.randint(ROWS, (ROWS, bag * rows_per_token), generator=random)
        _compare(
            "STEM feed-forward", partial(_gate, mode, rows_per_token), [gate, up, rows, grad, slots], device
        )


@torch.enable_grad()
def _gate(
    mode: str, rows_per_token: int, gate: Tensor, up: Tensor, rows: Tensor, grad: Tensor, slots: Tensor
) -> Sequence[Tensor]:
    operands = [None if mode == "gate" else gate, None if mode == "up" else up, rows]
    inputs = [operand.requires_grad_() for operand in operands if operand is not None]
    out = gated_lookup(*operands, slots, *Groups.of(slots, len(rows)), rows_per_token)
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


def check_gradient_sum(columns: int, dtype: torch.dtype, device: torch.device) -> None:
    """The fp32 sum of the gradients that several ranks send for the same rows."""
    random = torch.Generator().manual_seed(0)
    values = torch.randn(4 * ROWS, columns, generator=random).to(dtype)
    groups = Groups.of(torch.randint(3, (len(values), 1), generator=random), 3)

    def add(values: Tensor, *groups: Tensor) -> Sequence[Tensor]:
        return [sum_groups(values, *groups, 1.0, torch.promote_types(values.dtype, torch.float32))]

    _compare("STEM gradient sum", add, [values, *groups], device)


def check_table_update(columns: int, betas: tuple[float, float], eps: float, device: torch.device) -> None:
    """The catch-up of rows that have idled for various times, and their AdamW update."""
    random, idle = torch.Generator().manual_seed(0), IdleSteps(betas, eps)
    for _ in range(ROWS):
        idle.advance(0.1, 0.1)
    weight, exp_avg, root, grad = torch.randn(4, ROWS, columns, generator=random)
    coefficients = torch.from_numpy(idle.coefficients(np.arange(1, ROWS + 1)))
    how = adamw.Update(idle.step + 1, 0.1, 0.1, betas, eps)

    def update(ids: Tensor, coefficients: Tensor, grad: Tensor, *table: Tensor) -> Sequence[Tensor]:
        rows = torch.empty_like(grad)
        adamw.read(adamw.Table(*table), ids, coefficients, rows)
        caught_up, divisor = rows.clone(), torch.full((), 2.0, device=grad.device)
        adamw.update(adamw.Table(*table), ids, coefficients, rows, grad, divisor, how)
        return caught_up, *table

    inputs = [
        torch.randperm(ROWS, generator=random),
        coefficients,
        grad,
        weight,
        exp_avg,
        root.square() + 0.1,
    ]
    _compare("STEM table update", update, inputs, device)


def _compare(name: str, operation: Operation, inputs: list[Tensor], device: torch.device) -> None:
    """Raise if any row of any result is further from the twin's than rounding to its dtype explains."""
    expected = operation(
        *(x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True) for x in inputs)
    )
    actual = operation(*(x.to(device, copy=True) for x in inputs))
    shares = []  # of each result's tolerance
    for got, exact in zip(actual, expected, strict=True):
        wanted, tolerance = exact.float().to(device), max(FP32_TOLERANCE, 1.5 * torch.finfo(got.dtype).eps)
        sizes = wanted.norm(dim=-1)
        # A row may happen to be near zero, which says nothing about its rounding.
        errors = (got.float() - wanted).norm(dim=-1) / (sizes + sizes.mean() / 10 + 1e-30)
        shares.append(errors.max() / tolerance)
    if not (worst := torch.stack(shares).max().item()) <= 1:
        raise UsageError(
            f"The {name} kernel gives wrong results on {device}: it is off by {worst:.2g} times what rounding "
            "allows. Nothing was trained. Run `tst doctor` on this machine. If only this GPU fails, "
            "leave its node out. Otherwise install the versions in constraints.txt, and send us the report."
        )
