"""The fused head: output projection and bag cross-entropy, without ever holding all the logits.

With logits `z`, a position's loss is `Σᵢ wᵢ·(logsumexp(z) − z[yᵢ])`, so one softmax serves any bag size.
Positions go through one logits buffer a chunk at a time. The buffer is overwritten with its own gradient and
multiplied out at once, so the head costs three matrix products and the backward pass only scales the results.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_tst.devices import large_empty, uses_triton
from torchtitan_tst.superposition import softmax
from torchtitan_tst.torch_internals import assert_on_device, graph_is_retained, group_named

IGNORE_INDEX = -100

# Smaller chunks slow the matrix products down, and each chunk reads and writes the whole weight gradient.
CPU_CHUNK = 1024
GPU_CHUNKS = (4096, 8192, 16384)
# The hidden state's gradient is only `(chunk, width)`. This many elements give each SM of a B200 a tile or two.
GPU_PRODUCT = 6_000_000
CPU_TILE = 2048  # vocabulary entries a product, so that its operands stay in cache
PADDING = 64  # keeps rows aligned, and a power-of-two vocabulary from mapping them all to one cache set


def bag_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    slot_weights: Tensor | Sequence[float] | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    *,
    z_loss: float = 0.0,
    vocab_group: dist.ProcessGroup | None = None,
    chunk: int | None = None,
) -> Tensor:
    """The weighted cross-entropy of `hidden @ weight.T` against each position's bag of targets.

    `hidden: (…, width)`, `weight: (vocab, width)`, `targets: (…, s)`, `slot_weights: (s,)`. Targets of −100
    are ignored. "mean" divides by the total weight of the others, and is 0 if there are none. `z_loss` adds that
    multiple of the squared logsumexp to each target's loss.

    With `vocab_group`, each rank passes its `torch.chunk` of the vocabulary as `weight`, and the same `hidden`
    and `targets`. All get the whole loss; their gradients of `hidden` are partial and must be summed.

    `chunk` is the most positions whose logits are held at once. It changes speed and memory, not the result.
    """
    if weight.ndim != 2 or hidden.shape[-1] != weight.shape[1] or targets.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            "expected hidden (…, width), weight (vocab, width) and targets (…, s), but got "
            f"{tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(targets.shape)}"
        )
    if targets.is_floating_point():
        raise ValueError(f"targets must be token ids, not {targets.dtype}")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    if chunk is None:
        chunk = default_chunk(weight.shape[1], on_gpu=hidden.is_cuda)
    elif chunk < 1:
        raise ValueError(f"chunk must be at least 1, not {chunk}")

    device = hidden.device.type
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    exact = torch.promote_types(dtype, torch.float32)

    targets = targets.reshape(-1, targets.shape[-1]).long().contiguous()
    shares = (targets != IGNORE_INDEX).to(exact)
    if slot_weights is not None:
        slot_weights = torch.as_tensor(slot_weights, dtype=exact).detach()
        if slot_weights.shape != targets.shape[1:]:
            raise ValueError(
                f"{targets.shape[1]} targets a bag, but slot_weights is {tuple(slot_weights.shape)}"
            )
        shares = shares * slot_weights.to(shares.device, non_blocking=True)

    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, weight)]
    group = "" if vocab_group is None else vocab_group.group_name
    total = _BagLoss.apply(
        hidden.reshape(-1, weight.shape[1]), weight, targets, shares, z_loss, dtype, *wanted, group, chunk
    )
    if reduction == "sum":
        return total
    total_weight = shares.sum()
    return total / torch.where(total_weight == 0, 1, total_weight)


def default_chunk(width: int, *, on_gpu: bool) -> int:
    """The positions that `bag_cross_entropy` takes at once. A narrow model needs more to keep a GPU busy."""
    if not on_gpu:
        return CPU_CHUNK
    return next((chunk for chunk in GPU_CHUNKS if chunk * width >= GPU_PRODUCT), GPU_CHUNKS[-1])


def logits_buffer(positions: int, vocab: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty `(positions, vocab)` with padding after each row, which the Triton kernels may overwrite."""
    return large_empty(positions, (vocab // PADDING + 1) * PADDING, dtype, device)[:, :vocab]


class _BagLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        loss, *grads = _loss_and_gradients(hidden, weight, *rest)
        ctx.save_for_backward(*grads)
        ctx.dtypes = hidden.dtype, weight.dtype
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = [
            _scaled(grad, scale, dtype) if needed else None
            for grad, dtype, needed in zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad, strict=False)
        ]
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def _scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():
        return (grad * scale).to(dtype)
    needed_again = graph_is_retained()
    out = torch.empty_like(grad, dtype=dtype) if needed_again or dtype != grad.dtype else grad
    return torch.mul(grad, scale, out=out)


@torch.library.custom_op("torchtitan_tst::bag_loss", mutates_args=())
def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    shares: Tensor,
    z_loss: float,
    dtype: torch.dtype,
    for_hidden: bool,
    for_weight: bool,
    group_name: str,
    max_chunk: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss and its gradients. `targets` and their weights `shares` are `(positions, bag)`."""
    (positions, width), vocab, device = hidden.shape, len(weight), hidden.device
    group = group_named(group_name) if group_name else None
    targets = _local_targets(targets, vocab, group)
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    if not hidden.is_cuda:
        # Most CPUs multiply fp32 several times faster than bf16, and cannot sum bf16 products into fp32.
        hidden, weight = hidden.to(shares.dtype), weight.to(shares.dtype)
    if uses_triton(hidden):
        from torchtitan_tst.superposition import kernels as backend
    else:
        backend = softmax  # type: ignore[misc]

    chunks = max(1, -(-positions // max_chunk))
    chunk = max(1, -(-positions // chunks))
    tile = vocab if hidden.is_cuda else CPU_TILE
    tiles = [slice(start, start + tile) for start in range(0, vocab, tile)]
    buffer = logits_buffer(chunk, vocab, hidden.dtype, device)
    losses = shares.new_empty(positions)
    grad_hidden = shares.new_empty(positions if for_hidden else 0, width)
    grad_weight = large_empty(vocab if for_weight else 0, width, shares.dtype, device)
    if not positions:
        grad_weight.zero_()

    with torch.autocast(device.type, enabled=False):
        for start in range(0, positions, chunk):
            rows = slice(start, start + chunk)
            inputs = hidden[rows]
            logits = buffer[: len(inputs)]
            for ids in tiles:
                torch.mm(inputs, weight[ids].T, out=logits[:, ids])
            whole = None if group is None else _across_shards(backend.logsumexp(logits), group)
            losses[rows] = backend.to_gradient_(logits, targets[rows], shares[rows], whole, z_loss)
            for ids in tiles:
                if for_hidden:
                    _add_product(grad_hidden[rows], logits[:, ids], weight[ids], first=ids.start == 0)
                if for_weight:
                    _add_product(grad_weight[ids], logits[:, ids].T, inputs, first=start == 0)
    loss = losses.sum()
    if group is not None:
        dist.all_reduce(loss, group=group)
    return loss, grad_hidden, grad_weight


@_loss_and_gradients.register_fake
def _(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    shares: Tensor,
    z_loss: float,
    dtype: torch.dtype,
    for_hidden: bool,
    for_weight: bool,
    group_name: str,
    max_chunk: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rows = hidden.shape[0] if for_hidden else 0, weight.shape[0] if for_weight else 0
    return shares.new_empty(()), *(shares.new_empty(n, hidden.shape[1]) for n in rows)  # type: ignore[return-value]


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    wider: dict[str, Any] = {} if left.dtype == total.dtype else {"out_dtype": total.dtype}
    if first:
        torch.mm(left, right, **wider, out=total)
    else:
        torch.addmm(total, left, right, **wider, out=total)


def _local_targets(targets: Tensor, vocab: int, group: dist.ProcessGroup | None) -> Tensor:
    """Check the targets without a host sync, and count them from this rank's first id."""
    first_id: Tensor | int = 0
    whole_vocab: Tensor | int = vocab
    if group is not None:
        sizes = _gather(targets.new_full((1,), vocab), group)
        first_id, whole_vocab = sizes[: group.rank()].sum(), sizes.sum()
    valid = (targets == IGNORE_INDEX) | ((targets >= 0) & (targets < whole_vocab))
    assert_on_device(valid.all(), "bag_cross_entropy: a target is outside the vocabulary")
    return targets - first_id


def _across_shards(logsumexp: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _gather(logsumexp, group).view(group.size(), -1).logsumexp(0)


def _gather(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    gathered = values.new_empty(group.size(), len(values))
    dist.all_gather(list(gathered), values, group=group)
    return gathered.flatten()
