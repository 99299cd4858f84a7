"""The per-chunk work of the fused head in Triton, one program a position. See `softmax.py` for the contract."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_BLOCK = 16384


@triton.jit
def _row_start(logits, stride):
    # A chunk can hold more than 2³¹ logits.
    return logits + tl.program_id(0).to(tl.int64) * stride


@triton.jit
def _row_logsumexp(row, vocab: tl.constexpr, BLOCK: tl.constexpr):
    top = tl.full((), -3e38, tl.float32)
    mass = tl.zeros((), tl.float32)
    for start in range(0, vocab, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        z = tl.load(row + ids, mask=ids < vocab, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(z, 0))
        mass = mass * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top), 0)
        top = new_top
    return top + tl.log(mass)


@triton.jit
def logsumexp_kernel(logits, out, stride, vocab: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), _row_logsumexp(_row_start(logits, stride), vocab, BLOCK))


@triton.jit
def gradient_kernel(
    logits,
    targets,
    shares,
    whole,
    losses,
    stride,
    vocab: tl.constexpr,
    bag: tl.constexpr,
    SHARDED: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
):
    position = tl.program_id(0)
    row = _row_start(logits, stride)
    slots = tl.arange(0, SLOTS)
    target = tl.load(targets + position * bag + slots, mask=slots < bag, other=-1)
    share = tl.load(shares + position * bag + slots, mask=slots < bag, other=0.0)
    total = tl.sum(share, 0)
    here = (target >= 0) & (target < vocab)
    chosen = tl.load(row + target, mask=here, other=0.0).to(tl.float32)

    if SHARDED:  # noqa: SIM108 (only one branch may be compiled)
        log_sum = tl.load(whole + position)
    else:
        log_sum = _row_logsumexp(row, vocab, BLOCK)
    tl.store(losses + position, tl.sum(tl.where(here, share * (log_sum - chosen), 0.0), 0))

    # Other threads read the targets' logits, which the loop below overwrites.
    tl.debug_barrier()
    for done in range(0, vocab, BLOCK):
        # Last block first: it is the most likely to be still in cache.
        ids = (vocab - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
        z = tl.load(row + ids, mask=ids < vocab, other=float("-inf")).to(tl.float32)
        tl.store(row + ids, total * tl.exp(z - log_sum), mask=ids < vocab)
    tl.debug_barrier()

    # Redone in fp32, since `p − 1` cancels. Slots that hold the same token store the same value.
    pull = tl.zeros((SLOTS,), tl.float32)
    for slot in range(bag):
        same = target == tl.load(targets + position * bag + slot)
        pull += tl.where(same, tl.load(shares + position * bag + slot), 0.0)
    tl.store(row + target, total * tl.exp(tl.where(here, chosen - log_sum, 0.0)) - pull, mask=here)


def launch_settings(vocab: int) -> dict[str, int]:
    block = min(MAX_BLOCK, triton.next_power_of_2(vocab))
    return {"BLOCK": block, "num_warps": min(32, max(1, block // 512))}


def logsumexp(logits: Tensor) -> Tensor:
    positions, vocab = logits.shape
    out = logits.new_empty(positions, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        logsumexp_kernel[(positions,)](logits, out, logits.stride(0), vocab, **launch_settings(vocab))
    return out


def to_gradient_(logits: Tensor, targets: Tensor, shares: Tensor, whole: Tensor | None) -> Tensor:
    (positions, vocab), bag = logits.shape, targets.shape[1]
    losses = shares.new_empty(positions)
    with torch.cuda.device_of(logits):
        gradient_kernel[(positions,)](
            logits,
            targets,
            shares,
            whole,
            losses,
            logits.stride(0),
            vocab,
            bag,
            SHARDED=whole is not None,
            SLOTS=triton.next_power_of_2(bag),
            **launch_settings(vocab),
        )
    return losses
