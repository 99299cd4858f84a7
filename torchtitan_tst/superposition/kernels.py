"""The per-chunk work of the fused head in Triton, one program a position. See `softmax.py` for the contract.

A program reads its row twice: once for the softmax's normalizer, and once to overwrite it with the gradient.
Each thread keeps a maximum and a sum of its own, and they are combined once, after the first pass. So neither
loop has a barrier. Exponentials are in base 2, which is one instruction.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

VECTOR_BYTES = 16  # the widest load
MAX_WARPS = 16
LOADS = 2  # that a thread has under way at once

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
LOWEST = tl.constexpr(-1e30)  # a finite start for a maximum, since ∞ − ∞ is not a number


@triton.jit
def _row_start(logits, stride):
    # A chunk can hold more than 2³¹ logits.
    return logits + tl.program_id(0).to(tl.int64) * stride


@triton.jit
def _tile(LOADS: tl.constexpr, THREADS: tl.constexpr, VECTOR: tl.constexpr):
    """The offsets of one turn of a loop. Thread `t` has those in `[:, t, :]`."""
    vectors = tl.arange(0, LOADS)[:, None, None] * THREADS + tl.arange(0, THREADS)[None, :, None]
    return vectors * VECTOR + tl.arange(0, VECTOR)[None, None, :]


@triton.jit
def _load_last_tile(row, ids, vocab: tl.constexpr, PADDED: tl.constexpr):
    # A mask that ended inside a vector would make every load a scalar one.
    return tl.where(ids < vocab, tl.load(row + ids, mask=ids < PADDED).to(tl.float32), float("-inf"))


@triton.jit
def _add_tile(top, mass, z):
    new_top = tl.maximum(top, tl.max(tl.max(z, 2), 0) * LOG2_E)
    terms = tl.exp2(z * LOG2_E - new_top[None, :, None])
    return new_top, mass * tl.exp2(top - new_top) + tl.sum(tl.sum(terms, 2), 0)


@triton.jit
def _log2_sum(row, tile, vocab: tl.constexpr, PADDED: tl.constexpr):
    """The row's logsumexp, divided by ln 2."""
    WHOLE_TILES: tl.constexpr = vocab // tile.numel * tile.numel
    top = tl.full((tile.shape[1],), LOWEST, tl.float32)
    mass = tl.zeros((tile.shape[1],), tl.float32)
    for start in range(0, WHOLE_TILES, tile.numel):
        top, mass = _add_tile(top, mass, tl.load(row + start + tile).to(tl.float32))
    top, mass = _add_tile(top, mass, _load_last_tile(row, tile + WHOLE_TILES, vocab, PADDED))
    overall = tl.max(top, 0)
    return overall + tl.log2(tl.sum(mass * tl.exp2(top - overall), 0))


@triton.jit
def logsumexp_kernel(
    logits,
    out,
    stride,
    vocab: tl.constexpr,
    PADDED: tl.constexpr,
    LOADS: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Store the log-sum-exp of one position's logits."""
    tile = _tile(LOADS, THREADS, VECTOR)
    tl.store(out + tl.program_id(0), _log2_sum(_row_start(logits, stride), tile, vocab, PADDED) * LN_2)


@triton.jit
def gradient_kernel(
    logits,
    targets,
    shares,
    whole,
    losses,
    z_loss,
    stride,
    vocab: tl.constexpr,
    bag: tl.constexpr,
    SLOTS: tl.constexpr,
    PADDED: tl.constexpr,
    LOADS: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Store one position's bag loss, and overwrite its logits with their gradient."""
    position, row, tile = tl.program_id(0), _row_start(logits, stride), _tile(LOADS, THREADS, VECTOR)
    if whole is None:  # noqa: SIM108 (only one branch may be compiled)
        log2_sum = _log2_sum(row, tile, vocab, PADDED)
    else:
        log2_sum = tl.load(whole + position) * LOG2_E
    log_sum = log2_sum * LN_2

    slots = tl.arange(0, SLOTS)
    target = tl.load(targets + position * bag + slots, mask=slots < bag, other=-1)
    share = tl.load(shares + position * bag + slots, mask=slots < bag, other=0.0)
    scale = tl.sum(share, 0) * (1 + 2 * z_loss * log_sum)
    here = (target >= 0) & (target < vocab)
    chosen = tl.load(row + target, mask=here, other=0.0).to(tl.float32)
    log2_chance = tl.where(here, chosen * LOG2_E - log2_sum, 0.0)
    by_slot = tl.where(here, share * (z_loss * log_sum * log_sum - log2_chance * LN_2), 0.0)
    tl.store(losses + position, tl.sum(by_slot, 0))

    # Other threads read the targets' logits, which the stores below overwrite.
    tl.debug_barrier()
    # From the end backwards, since the end is the most likely to be still in cache.
    WHOLE_TILES: tl.constexpr = vocab // tile.numel * tile.numel
    ids = tile + WHOLE_TILES
    z = _load_last_tile(row, ids, vocab, PADDED)
    tl.store(row + ids, scale * tl.exp2(z * LOG2_E - log2_sum), mask=ids < PADDED)
    for done in range(0, WHOLE_TILES, tile.numel):
        place = row - done + (WHOLE_TILES - tile.numel) + tile
        tl.store(place, scale * tl.exp2(tl.load(place).to(tl.float32) * LOG2_E - log2_sum))
    tl.debug_barrier()

    # Redone in fp32, since `p − 1` cancels. Slots that hold the same token store the same value.
    pull = tl.zeros((SLOTS,), tl.float32)
    for slot in range(bag):
        same = target == tl.load(targets + position * bag + slot)
        pull += tl.where(same, tl.load(shares + position * bag + slot), 0.0)
    tl.store(row + target, scale * tl.exp2(log2_chance) - pull, mask=here)


def _launch(kernel, logits, *args, **constants):
    """Run a kernel on each row. Where rows are far enough apart, it may overwrite the rest of their last vector."""
    (positions, vocab), stride = logits.shape, logits.stride(0)
    vector = VECTOR_BYTES // logits.element_size()
    vectors = triton.cdiv(vocab, vector)
    warps = min(MAX_WARPS, triton.next_power_of_2(triton.cdiv(vectors, 32 * LOADS)))
    padded = vectors * vector if vectors * vector <= stride else vocab
    tile = {"PADDED": padded, "LOADS": LOADS, "THREADS": 32 * warps, "VECTOR": vector}
    with torch.cuda.device_of(logits):
        kernel[(positions,)](logits, *args, stride, vocab, **constants, **tile, num_warps=warps)


def logsumexp(logits: Tensor) -> Tensor:
    """Each row's logsumexp, in fp32."""
    out = logits.new_empty(len(logits), dtype=torch.float32)
    _launch(logsumexp_kernel, logits, out)
    return out


def to_gradient_(
    logits: Tensor, targets: Tensor, shares: Tensor, whole: Tensor | None, z_loss: float = 0.0
) -> Tensor:
    """Overwrite the logits with the loss's gradient, and return each position's loss."""
    losses, bag = shares.new_empty(len(logits)), targets.shape[1]
    sizes = {"bag": bag, "SLOTS": triton.next_power_of_2(bag)}
    _launch(gradient_kernel, logits, targets, shares, whole, losses, float(z_loss), **sizes)
    return losses
