"""Fold sequences of tokens into bags, and embed a bag as the mean of its tokens."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Sides = Literal["both", "input", "output"]


def fold(tokens: Tensor, bag_size: int, sides: Sides = "both") -> tuple[Tensor, Tensor]:
    """Cut sequences of tokens into the inputs and targets of `L` positions, as views.

    | sides  | tokens       | inputs    | targets   |
    | both   | (…, (L+1)·s) | (…, L, s) | (…, L, s) |
    | input  | (…, (L+1)·s) | (…, L, s) | (…, L, 1) |
    | output | (…, L+s)     | (…, L, 1) | (…, L, s) |
    """
    if bag_size < 1:
        raise ValueError(f"bag_size must be at least 1, not {bag_size}")
    length = tokens.shape[-1]
    if sides == "output":
        if length <= bag_size:
            raise ValueError(
                f"a sequence of {length} tokens is too short for one token and a bag of {bag_size}"
            )
        return tokens[..., :-bag_size, None], tokens[..., 1:].unfold(-1, bag_size, 1)
    if sides not in ("both", "input"):
        raise ValueError(f"sides must be 'both', 'input' or 'output', not {sides!r}")
    if length % bag_size or length < 2 * bag_size:
        raise ValueError(
            f"a sequence must hold two or more whole bags of {bag_size}, but has {length} tokens"
        )
    bags = tokens.unflatten(-1, (-1, bag_size))
    return bags[..., :-1, :], bags[..., 1:, :] if sides == "both" else bags[..., 1:, :1]


def bag_embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """The mean of each bag's embeddings, summed in fp32. `ids: (…, s)`, `weight: (vocab, width)`."""
    if ids.shape[-1] == 1:
        return F.embedding(ids.squeeze(-1), weight)
    # CUDA's kernels sum in fp32 whatever the weight's type. The CPU's do not.
    table = weight if weight.is_cuda else weight.to(torch.promote_types(weight.dtype, torch.float32))
    means = F.embedding_bag(ids.reshape(-1, ids.shape[-1]), table, mode="mean")
    return means.to(weight.dtype).view(*ids.shape[:-1], weight.shape[1])


def shard_of_bag_embedding(ids: Tensor, shard: Tensor, first_id: int) -> Tensor:
    """What the vocabulary rows from `first_id` on add to `bag_embedding`, in fp32."""
    local = ids.reshape(-1, ids.shape[-1]) - first_id
    shares = ((local >= 0) & (local < len(shard))) / ids.shape[-1]
    parts = F.embedding_bag(
        local.clamp(0, len(shard) - 1), shard.float(), mode="sum", per_sample_weights=shares
    )
    return parts.view(*ids.shape[:-1], shard.shape[1])


def stand_ins(bags: Tensor, separator: int | None) -> Tensor:
    """One id for each bag, from which document masks can be built: the separator if the bag holds it."""
    last = bags[..., -1]
    if separator is None or bags.shape[-1] == 1:
        return last.contiguous()
    return last.masked_fill((bags == separator).any(-1), separator).contiguous()
