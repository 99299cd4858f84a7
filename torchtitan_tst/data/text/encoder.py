"""Turn documents into the tokens that TorchTitan's tokenizer gives them, many at a time."""

import json
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Protocol

import numpy as np
from tokenizers import Tokenizer

from torchtitan_tst.errors import UsageError

PROBE = "The Quick brown fox's 12345 jumps,\n\n\tnaïve  café 東京."
"""Tells apart tokenizers that share a vocabulary. Fingerprints are saved, so it must never change."""

PIECE = 2**16
"""Longer documents are tokenized in pieces: whole, one takes one core and over 100 bytes a character."""
MAX_PIECE = 2**24
_CONTEXT = 256
WORD_END = re.compile(r"(?<=\w)\W")


class Encoder(Protocol):
    """What the data path needs of a tokenizer."""

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary. Every token id is below it."""

    @property
    def fingerprint(self) -> str:
        """A digest that tells this tokenizer from others, for shards and checkpoints to record."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each document's tokens, with its BOS and EOS."""

    def retokenize(self, ids: list[int]) -> list[int]:
        """The tokens of the text that `ids` spell, or `ids` if the tokenizer cannot spell them."""


@dataclass(frozen=True)
class BatchEncoder:
    """A Hugging Face tokenizer, and the ids that go before and after every document."""

    tokenizer: Tokenizer
    prefix: list[int]
    suffix: list[int]
    bos_id: int | None
    eos_id: int | None
    """None when it is the same token as BOS, as in TorchTitan: documents then only begin with it."""

    @classmethod
    def wrap(cls, tokenizer: Tokenizer, bos_id: int | None, eos_id: int | None) -> "BatchEncoder":
        """Adds BOS and EOS to a document unless the tokenizer's own template already does."""
        if tokenizer.truncation or tokenizer.padding:
            tokenizer = Tokenizer.from_str(tokenizer.to_str())
            tokenizer.no_truncation()
            tokenizer.no_padding()
        template = tokenizer.encode("").ids
        marks = tokenizer.encode(PROBE).special_tokens_mask
        leading = marks.index(0) if 0 in marks else len(template)
        bos, eos = ([] if token is None or token in template else [token] for token in (bos_id, eos_id))
        return cls(tokenizer, bos + template[:leading], template[leading:] + eos, bos_id, eos_id)

    @cached_property
    def vocab_size(self) -> int:
        """One more than the highest token id, even if some lower ids are unused."""
        return max(self.tokenizer.get_vocab().values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Ignores how the files are laid out, and tokens added after the vocabulary."""
        vocab = sorted(self.tokenizer.get_vocab(with_added_tokens=False).items())
        return sha256(json.dumps([vocab, self.encode([PROBE])[0].tolist()]).encode()).hexdigest()[:16]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each document's tokens as uint32, between `prefix` and `suffix`. Long documents are tokenized in pieces."""
        pieces = ((number, *piece) for number, text in enumerate(texts) for piece in self._pieces(text))
        prefix, suffix = np.array(self.prefix, np.uint32), np.array(self.suffix, np.uint32)
        documents = [[prefix] for _ in texts]
        for group in _groups(pieces):
            encodings = self.tokenizer.encode_batch_fast(
                [text for _, text, _ in group], add_special_tokens=False
            )
            for (number, _, context), encoding in zip(group, encodings, strict=True):
                documents[number].append(np.frombuffer(array("I", encoding.ids), np.uint32)[context:])
        return [np.concatenate([*parts, suffix]) for parts in documents]

    def retokenize(self, ids: list[int]) -> list[int]:
        """Decode `ids` and tokenize that text again. A tokenizer with no decoder returns `ids` unchanged."""
        if self.tokenizer.decoder is None:
            return ids
        return self._ids(self.tokenizer.decode(ids, skip_special_tokens=False))

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _pieces(self, text: str) -> Iterator[tuple[str, int]]:
        """Overlapping pieces of a text, each with the number of its first tokens that are only context.

        The context keeps a tokenizer from treating a piece as the start of a text.
        """
        start, context = 0, 0
        while len(text) - start > 2 * PIECE:
            for match in WORD_END.finditer(text, start + PIECE, start + MAX_PIECE):
                cut = match.start()
                before = self._ids(text[cut - _CONTEXT : cut])
                if self._ids(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                    break
            else:
                break
            yield text[start:cut], context
            start, context = cut - _CONTEXT, len(before)
        if len(text) - start > MAX_PIECE:
            raise UsageError(
                f"The document that begins {text[:40]!r} runs for more than {MAX_PIECE:,} characters without "
                "the end of a word. Remove it or split it."
            )
        yield text[start:], context


def _groups(pieces: Iterator[tuple[int, str, int]]) -> Iterator[list[tuple[int, str, int]]]:
    """Bounds what the tokenizer holds at once when one document is huge."""
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += len(piece[1])
        if size >= 2**23:
            yield group
            group, size = [], 0
    yield group
