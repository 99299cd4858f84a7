"""What a STEM feed-forward computes between its projections. This file needs nothing but PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# A bigram's hash is (a·previous + b·token) mod p. Stored tables depend on these numbers.
HASH_A, HASH_B, HASH_P = 1_327_217_885, 889_516_852, 2**31 - 1


def bigram_ids(ids: Tensor, previous: Tensor, vocab: int, rows: int, markers: Sequence[int]) -> Tensor:
    """The row of each pair of tokens, among the `rows` that follow the vocabulary's own.

    `markers` are the token that separates documents, and any that begins them. Each counts as following the first,
    whatever stands before it, so that no pair spans two documents.
    """
    for marker in markers:
        previous = previous.masked_fill(ids == marker, markers[0])
    return vocab + (HASH_A * previous.long() + HASH_B * ids.long()) % HASH_P % rows


def with_bigrams(bags: Tensor, vocab: int, rows: int, markers: Sequence[int]) -> Tensor:
    """`(batch, positions, bag)` → `(batch, positions, 2·bag)`: each bag's ids, then the rows of their bigrams.

    A sequence starts as a document does, after the first of the markers.
    """
    ids = bags.flatten(1)
    pairs = bigram_ids(ids, F.pad(ids[:, :-1], (1, 0), value=markers[0]), vocab, rows, markers)
    return torch.cat([bags, pairs.view(bags.shape)], dim=-1)


def operands(gate: Tensor | None, up: Tensor | None, row: Tensor) -> tuple[Tensor, Tensor]:
    """The input of the SiLU and its factor. The table's row stands in for a missing projection."""
    if gate is None:
        assert up is not None
        return row, up
    return gate, row if up is None else up + row


def gated(gate: Tensor | None, up: Tensor | None, row: Tensor) -> Tensor:
    """`SiLU(gate) * up`, where the table's row replaces a projection that is None, or else is added to `up`."""
    activated, factor = operands(gate, up, row)
    return F.silu(activated) * factor
