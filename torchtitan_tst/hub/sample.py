"""Rows of real tokens, for measuring a model's loss and counting its tokens."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.sources import find_all, open_shards
from torchtitan_tst.data.loading.validation import ValidationRows
from torchtitan_tst.data.text.documents import read_documents
from torchtitan_tst.data.text.tokenizer_folder import load_encoder
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import Description


def sample_rows(
    flag: str, entries: Sequence[str], tokenizer: Path, data: Data, *, length: int, tokens: int
) -> Tensor:
    """`(rows, length)`, about `tokens` in all: spread evenly over shards, or from the start of text."""
    if not entries:
        raise UsageError(
            f"This needs text or token shards, and no [data] section names any. Give {flag} PATH."
        )
    encoder = load_encoder(tokenizer)
    paths, files = find_all(flag, entries)
    texts = filter(None, chain.from_iterable(read_documents(file, data.text_field) for file in files))
    rows = ValidationRows(
        open_shards(paths, data, encoder, encoder.vocab_size, 1).shards if paths else [],
        texts if files else None,
        encoder,
        vocab_size=encoder.vocab_size,
        seq_len=length - 1,
        batch_size=1,
        limit=max(1, tokens // length),
        rank=0,
        ranks=1,
    )
    return torch.cat(list(rows))


def data_section(description: Description) -> Data:
    """Where a run's data is, from any working folder, and how to read it."""
    how = {key: description.settings[f"data.{key}"] for key in ("dtype", "text_field")}
    return Data(description.data("train"), description.data("validation"), **how)


@torch.no_grad()
def mean_loss(model: Any, rows: Tensor) -> float:
    """Next-token loss in nats."""
    total = 0.0
    for batch in rows.to(model.device).split(max(1, 2048 // rows.shape[1])):
        logits = model(batch[:, :-1], use_cache=False).logits.flatten(0, 1).float()
        total += torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten(), reduction="sum").item()
    return total / rows[:, 1:].numel()
