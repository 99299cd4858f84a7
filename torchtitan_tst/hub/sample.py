"""Sequences of real tokens, for measuring a model's loss and counting its tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.survey import find_held_out
from torchtitan_tst.data.loading.validation import ValidationSequences, held_out_texts
from torchtitan_tst.data.text.plain_text import as_plain_text
from torchtitan_tst.data.text.tokenizer_folder import load_encoder
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import Description


def sample_rows(
    flag: str, entries: Sequence[str], tokenizer: Path, data: Data, *, length: int, tokens: int
) -> Tensor:
    """`(sequences, length)`, about `tokens` in all: spread evenly over shards, or from the start of text."""
    if not entries:
        raise UsageError(
            f"This needs text or token shards, and no [data] section names any. Give {flag} PATH."
        )
    encoder = load_encoder(tokenizer)
    found = find_held_out(flag, entries, data, encoder)
    if found.files and not data.parse_special_tokens:
        encoder = as_plain_text(encoder, tokenizer)
    sequences = ValidationSequences(
        found.shards,
        held_out_texts(found.files, data) if found.files else None,
        encoder,
        vocab_size=encoder.vocab_size,
        seq_len=length - 1,
        batch_size=1,
        limit=max(1, tokens // length),
        rank=0,
        ranks=1,
    )
    return torch.cat(list(sequences))


def data_section(description: Description) -> Data:
    """Where a run's data is, from any working folder, and how to read it."""
    keys, stored = (
        ("dtype", "text_field", "parse_special_tokens", "skip_broken_records"),
        description.values["data"],
    )
    how = {key: stored[key] for key in keys if key in stored}
    return Data(description.data("train"), description.data("validation"), **how)


@torch.no_grad()
def mean_loss(model: Any, sequences: Tensor) -> float:
    """Next-token loss in nats."""
    total = 0.0
    for batch in sequences.to(model.device).split(max(1, 2048 // sequences.shape[1])):
        logits = model(batch[:, :-1], use_cache=False).logits.flatten(0, 1).float()
        total += torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten(), reduction="sum").item()
    return total / sequences[:, 1:].numel()
