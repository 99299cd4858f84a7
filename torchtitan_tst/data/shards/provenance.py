"""Tell from their ids that shards with no manifest are being read wrongly."""

from itertools import pairwise

import numpy as np

from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.errors import UsageError

_SHARDS_SAMPLED = 4
_AGREEMENT = 0.95
"""On prose, a tokenizer reproduces nearly all its own pairs of tokens. GPT-2's and SmolLM2's
reproduce at most 0.91 of each other's."""


def check_provenance(shards: ShardSet, encoder: Encoder) -> None:
    """Ids survive being decoded and tokenized again only under the tokenizer that made them."""
    count = len(shards.shards)
    numbers = range(0, count, -(-count // _SHARDS_SAMPLED))
    windows = [window for number in numbers for window in shards.sample(number)]
    path = shards.shards[0].path
    if shards.shards[0].dtype.itemsize == 2 and all(map(_is_split_in_halves, windows)):
        raise UsageError(
            f'Every second token of {path} is nearly 0: they are 4 bytes wide. Set data.dtype = "uint32".'
        )
    agreements = [_agreement(window.tolist(), encoder) for window in windows if _is_like_text(window)]
    if agreements and max(agreements) < _AGREEMENT:
        raise UsageError(
            f"{path} seems to come from another tokenizer: its tokens change when this one decodes and "
            "tokenizes them again. Set model.hf_assets_path to the tokenizer that made it, or "
            "data.check_tokenizer = false if it is not text."
        )


def _is_split_in_halves(window: np.ndarray) -> bool:
    even, odd = window[::2], window[1::2]
    return len(window) >= 64 and any(
        high.max() < 8 <= len(set(low)) for low, high in ((even, odd), (odd, even))
    )


def _is_like_text(window: np.ndarray) -> bool:
    """Text has a few very common tokens and many rare ones. Random or counting ids do not have both."""
    counts = np.sort(np.unique(window, return_counts=True)[1])
    return (
        len(window) >= 512
        and counts[-10:].sum() > 0.15 * len(window)
        and (counts == 1).sum() > 0.08 * len(window)
    )


def _agreement(ids: list[int], encoder: Encoder) -> float:
    again = set(pairwise(encoder.retokenize(ids)))
    return sum(pair in again for pair in pairwise(ids)) / (len(ids) - 1)
