"""TorchTitan's tokenizer object, as the data path's `Encoder`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
from torchtitan.components.tokenizer import BaseTokenizer, HuggingFaceTokenizer

from torchtitan_tst.data.text.encoder import PROBE, BatchEncoder, Encoder
from torchtitan_tst.errors import UsageError


@dataclass(frozen=True)
class OwnEncoder:
    """A train spec's own tokenizer, which can only be called a document at a time."""

    tokenizer: BaseTokenizer

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary, as the tokenizer reports it."""
        return self.tokenizer.get_vocab_size()

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the vocabulary's size and of the tokens of a fixed text."""
        return sha256(repr((self.vocab_size, self.encode([PROBE])[0].tolist())).encode()).hexdigest()[:16]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each document's tokens as uint32, with its BOS and EOS."""
        return [
            np.array(self.tokenizer.encode(text, add_bos=True, add_eos=True), np.uint32) for text in texts
        ]

    def retokenize(self, ids: list[int]) -> list[int]:
        """Return `ids` unchanged, as `Encoder` allows for a tokenizer that cannot spell them."""
        return ids  # Nothing says that its `decode` undoes its `encode`.


def as_encoder(tokenizer: BaseTokenizer | None, vocab_size: int) -> Encoder:
    """Refuses a tokenizer with ids that the model, of `vocab_size`, has no row for."""
    if tokenizer is None:
        raise UsageError("This train spec builds no tokenizer. Give it a build_tokenizer_fn.")
    encoder: Encoder
    if type(tokenizer).encode is HuggingFaceTokenizer.encode:
        encoder = BatchEncoder.wrap(tokenizer.tokenizer, tokenizer.bos_id, tokenizer.eos_id)
    else:
        encoder = OwnEncoder(tokenizer)
    if encoder.vocab_size > vocab_size:
        raise UsageError(
            f"The tokenizer has {encoder.vocab_size:,} tokens, the model's vocabulary only {vocab_size:,}. "
            "Set model.hf_assets_path to the model's tokenizer, or choose a model.flavor with room for it."
        )
    return encoder
