"""The per-chunk work of the fused head in plain PyTorch. `kernels.py` is its twin for GPUs."""

import torch
from torch import Tensor

BLOCK = 1 << 20  # logits handled together, so that each pass over them after the first hits the cache


def logsumexp(logits: Tensor) -> Tensor:
    """Each position's log-sum-exp of `logits: (positions, vocab)`, in blocks to keep temporary tensors small."""
    return torch.cat([block.logsumexp(1) for block in logits.split(_block_rows(logits))])


def to_gradient_(
    logits: Tensor, targets: Tensor, shares: Tensor, whole: Tensor | None, z_loss: float = 0.0
) -> Tensor:
    """Overwrite `logits: (positions, vocab)` with the loss's gradient, and return each position's loss.

    `targets` and `shares` are `(positions, bag)`. If the logits are one shard of the vocabulary, `whole` is the
    logsumexp over all shards, and targets outside this one are left to their own.
    """
    total = shares.sum(1, keepdim=True)
    shares = shares * ((targets >= 0) & (targets < logits.shape[1]))
    targets = targets.clamp(0, logits.shape[1] - 1)
    chosen = logits.gather(1, targets)
    normalizer = torch.empty_like(total) if whole is None else whole[:, None]
    step = _block_rows(logits)
    for block, log_sum, scale in zip(
        logits.split(step), normalizer.split(step), total.split(step), strict=True
    ):
        if whole is None:
            top = block.amax(1, keepdim=True)
            mass = block.sub_(top).exp_().sum(1, keepdim=True)
            torch.add(top, mass.log(), out=log_sum)
            block.mul_(scale * (1 + 2 * z_loss * log_sum) / mass)
        else:
            block.sub_(log_sum).exp_().mul_(scale * (1 + 2 * z_loss * log_sum))
    logits.scatter_add_(1, targets, -shares)
    return (shares * (normalizer - chosen + z_loss * normalizer.square())).sum(1)


def _block_rows(logits: Tensor) -> int:
    return max(1, BLOCK // logits.shape[1])
