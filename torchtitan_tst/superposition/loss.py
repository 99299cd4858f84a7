"""The fused head: output projection and bag cross-entropy, without ever holding all the logits.

With logits `z`, a position's loss is `Σᵢ wᵢ·(logsumexp(z) − z[yᵢ])`, so one softmax serves any bag size.
Positions go through one logits buffer a chunk at a time. The buffer is overwritten with its own gradient and
multiplied out at once, so the head costs three matrix products and the backward pass only scales the results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_tst.devices import large_empty, uses_triton
from torchtitan_tst.superposition import softmax
from torchtitan_tst.superposition.sampling import Sample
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
    sample: Sample | None = None,
    vocab_group: dist.ProcessGroup | None = None,
    chunk: int | None = None,
) -> Tensor:
    """The weighted cross-entropy of `hidden @ weight.T` against each position's bag of targets.

    `hidden: (…, width)`, `weight: (vocab, width)`, `targets: (…, s)`, `slot_weights: (s,)`. Targets of −100
    are ignored. "mean" divides by the total weight of the others, and is 0 if there are none.

    `z_loss` adds that multiple of the squared logsumexp to each target's loss. With a `sample`, which `draw_sample`
    made from the same targets, the softmax is over its tokens only.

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
    drawn = (None, None, None) if sample is None else _my_part(sample, len(targets), len(weight), vocab_group)
    total = _BagLoss.apply(
        hidden.reshape(-1, weight.shape[1]),
        weight,
        targets,
        shares,
        *drawn,
        z_loss,
        dtype,
        *wanted,
        group,
        chunk,
    )
    if reduction == "sum":
        return total
    total_weight = shares.sum()
    return total / torch.where(total_weight == 0, 1, total_weight)


def _my_part(
    sample: Sample, positions: int, rows: int, group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The sample's ids and boosts, and on the CPU, where this rank's rows of the head start and stop in each group."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    mine = range(sample.vocab)[rank * -(-sample.vocab // ranks) :][: -(-sample.vocab // ranks)]
    if len(mine) != rows or positions % len(sample.ids):
        raise ValueError("the sample was drawn for another vocabulary, or for targets of another shape")
    edges = torch.tensor([[mine.start, mine.stop]] * len(sample.ids))
    return sample.ids, sample.boosts, torch.searchsorted(sample.host_ids, edges)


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
        ctx.dtypes, ctx.others = (hidden.dtype, weight.dtype), len(rest)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = [
            _scaled(grad, scale, dtype) if needed else None
            for grad, dtype, needed in zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad, strict=False)
        ]
        return *grads, *[None] * ctx.others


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
    ids: Tensor | None,
    boosts: Tensor | None,
    bounds: Tensor | None,
    z_loss: float,
    dtype: torch.dtype,
    for_hidden: bool,
    for_weight: bool,
    group_name: str,
    max_chunk: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss and its gradients. `targets` and their weights `shares` are `(positions, bag)`."""
    (positions, width), vocab = hidden.shape, len(weight)
    group = group_named(group_name) if group_name else None
    first_id = _first_id(targets, vocab, group)
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    if not hidden.is_cuda:
        # Most CPUs multiply fp32 several times faster than bf16, and cannot sum bf16 products into fp32.
        hidden, weight = hidden.to(shares.dtype), weight.to(shares.dtype)
    losses = shares.new_empty(positions)
    grad_hidden = shares.new_empty(positions if for_hidden else 0, width)
    grad_weight = large_empty(vocab if for_weight else 0, width, shares.dtype, hidden.device)
    head = _Head(hidden, shares, losses, grad_hidden, z_loss, group, max_chunk)

    with torch.autocast(hidden.device.type, enabled=False):
        if not positions:
            grad_weight.zero_()
        elif ids is None or boosts is None or bounds is None:
            head.score(range(positions), targets - first_id, weight, None, grad_weight)
        else:
            grad_weight.zero_()
            places = _places(targets, ids)
            own_ids, each = ids - first_id, positions // len(ids)
            for number, (start, stop) in enumerate(bounds.tolist()):
                rows = own_ids[number, start:stop]
                of_rows = large_empty(len(rows) * for_weight, width, shares.dtype, hidden.device)
                members = range(number * each, (number + 1) * each)
                # New tensors are aligned. Slices would not always be, and the kernel would compile for each case.
                slots, raised = places[number] - start, boosts[number, start:stop].clone()
                head.score(members, slots, weight.index_select(0, rows), raised, of_rows)
                if for_weight:
                    grad_weight.index_add_(0, rows, of_rows)
    loss = losses.sum()
    if group is not None:
        dist.all_reduce(loss, group=group)
    return loss, grad_hidden, grad_weight


@_loss_and_gradients.register_fake
def _(hidden: Tensor, weight: Tensor, targets: Tensor, shares: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, for_hidden, for_weight, _, _ = rest
    rows = hidden.shape[0] if for_hidden else 0, weight.shape[0] if for_weight else 0
    return shares.new_empty(()), *(shares.new_empty(n, hidden.shape[1]) for n in rows)


@dataclass(frozen=True)
class _Head:
    """One call's positions, and where their results go. A gradient that is not wanted has no rows."""

    hidden: Tensor
    shares: Tensor
    losses: Tensor
    grad_hidden: Tensor
    z_loss: float
    group: dist.ProcessGroup | None
    max_chunk: int

    def score(
        self, positions: range, targets: Tensor, weight: Tensor, boosts: Tensor | None, grad_weight: Tensor
    ) -> None:
        """Take some positions through a softmax over the rows of `weight`, which their `targets` index."""
        if uses_triton(self.hidden):
            from torchtitan_tst.superposition import kernels as backend
        else:
            backend = softmax  # type: ignore[misc]
        chunk = -(-len(positions) // -(-len(positions) // self.max_chunk))
        tile = len(weight) if weight.is_cuda else CPU_TILE
        tiles = [slice(start, start + tile) for start in range(0, len(weight), tile)]
        buffer = logits_buffer(chunk, len(weight), weight.dtype, weight.device)
        for done in range(0, len(positions), chunk):
            rows = slice(positions.start + done, min(positions.start + done + chunk, positions.stop))
            inputs = self.hidden[rows]
            logits = buffer[: len(inputs)]
            for ids in tiles:
                torch.mm(inputs, weight[ids].T, out=logits[:, ids])
            whole = (
                None if self.group is None else _across_shards(backend.logsumexp(logits, boosts), self.group)
            )
            self.losses[rows] = backend.to_gradient_(
                logits, targets[done : done + chunk], self.shares[rows], whole, boosts, self.z_loss
            )
            for ids in tiles:
                if len(self.grad_hidden):
                    _add_product(self.grad_hidden[rows], logits[:, ids], weight[ids], first=ids.start == 0)
                if len(grad_weight):
                    _add_product(grad_weight[ids], logits[:, ids].T, inputs, first=done == 0)


def _places(targets: Tensor, ids: Tensor) -> Tensor:
    """Where each target stands among its group's `ids`, as `(groups, positions, bag)`."""
    by_group = targets.view(len(ids), -1)
    places = torch.searchsorted(ids, by_group).clamp_(max=ids.shape[1] - 1)
    is_there = (ids.gather(1, places) == by_group) | (by_group == IGNORE_INDEX)
    assert_on_device(is_there.all(), "bag_cross_entropy: the sample was drawn for other targets")
    return places.view(len(ids), -1, targets.shape[1])


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    wider: dict[str, Any] = {} if left.dtype == total.dtype else {"out_dtype": total.dtype}
    if first:
        torch.mm(left, right, **wider, out=total)
    else:
        torch.addmm(total, left, right, **wider, out=total)


def _first_id(targets: Tensor, vocab: int, group: dist.ProcessGroup | None) -> Tensor | int:
    """The first id of this rank's `vocab` rows. Also checks the targets, without a host sync."""
    first_id: Tensor | int = 0
    whole_vocab: Tensor | int = vocab
    if group is not None:
        sizes = _gather(targets.new_full((1,), vocab), group)
        first_id, whole_vocab = sizes[: group.rank()].sum(), sizes.sum()
    valid = (targets == IGNORE_INDEX) | ((targets >= 0) & (targets < whole_vocab))
    assert_on_device(valid.all(), "bag_cross_entropy: a target is outside the vocabulary")
    return first_id


def _across_shards(logsumexp: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _gather(logsumexp, group).view(group.size(), -1).logsumexp(0)


def _gather(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    gathered = values.new_empty(group.size(), len(values))
    dist.all_gather(list(gathered), values, group=group)
    return gathered.flatten()
