"""Tell from their ids that shards with no manifest are being read wrongly."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from torchtitan_tst.data.shards.formats import Shard
from torchtitan_tst.data.shards.shard_set import sample
from torchtitan_tst.data.spread import spread
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.errors import UsageError

_SHARDS_SAMPLED = 4
_AGREEMENT = 0.95
"""On prose, a tokenizer reproduces nearly all its own pairs of tokens. GPT-2's and SmolLM2's
reproduce at most 0.91 of each other's."""
_WIDER_TYPES = {8: "int64", 4: "uint32", 2: "uint16"}


def check_width(shard: Shard, windows: np.ndarray) -> None:
    """Refuse a shard whose `windows: (3, tokens)` show that each real token is being read as several."""
    for width, name in _WIDER_TYPES.items():  # widest first, since 8 bytes also look like twice 4
        pieces = width // shard.dtype.itemsize
        if (
            pieces > 1
            and shard.tokens % pieces == 0
            and _is_split(windows[::2], pieces, shard.dtype.itemsize)
        ):
            raise UsageError(
                f"Read as {shard.dtype.name}, the tokens of {shard.path} come with zeros between them: they are "
                f'{width} bytes wide. Set data.dtype = "{name}".'
            )


def _is_split(ends: np.ndarray, pieces: int, piece_bytes: int) -> bool:
    """Whether the tokens at a file's two ends, joined so many at a time, are varied ids of a plausible vocabulary."""
    columns = ends.reshape(-1, pieces)
    joined = columns @ (2.0 ** (8 * piece_bytes * np.arange(pieces)))
    largest = 2**19 if piece_bytes * pieces > 2 else 2**11
    return len(np.unique(columns[:, 0])) >= 8 and joined.max() < largest


def check_tokenizer(shards: Sequence[Shard], encoder: Encoder, vocab_size: int) -> None:
    """Ids survive being decoded and tokenized again only under the tokenizer that made them."""
    windows = [window for shard in spread(shards, _SHARDS_SAMPLED) for window in sample(shard, vocab_size)]
    agreements = [_agreement(window.tolist(), encoder) for window in windows if _is_like_text(window)]
    if agreements and max(agreements) < _AGREEMENT:
        raise UsageError(
            f"{shards[0].path} seems to come from another tokenizer: its tokens change when this one decodes and "
            "tokenizes them again. Set model.hf_assets_path to the tokenizer that made it, or "
            "data.check_tokenizer = false if it is not text."
        )


def _is_like_text(window: np.ndarray) -> bool:
    """Text has a few very common tokens and many rare ones. Random or counting ids do not have both."""
    counts = np.sort(np.unique(window, return_counts=True)[1])
    return bool(
        len(window) >= 512
        and counts[-10:].sum() > 0.15 * len(window)
        and (counts == 1).sum() > 0.08 * len(window)
    )


def _agreement(ids: list[int], encoder: Encoder) -> float:
    again = set(pairwise(encoder.retokenize(ids)))
    return sum(pair in again for pair in pairwise(ids)) / (len(ids) - 1)
