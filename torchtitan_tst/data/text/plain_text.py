"""Tokenize text as text, even where it spells a special token: HTML's `<s>` is not the start of a document."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from torchtitan_tst.data.text.encoder import BatchEncoder
from torchtitan_tst.data.text.tokenizer_folder import read_settings


@dataclass(frozen=True)
class PlainTextEncoder(BatchEncoder):
    """An encoder whose only special tokens are those that it puts around each document."""

    spellings: dict[int, list[int]] = field(default_factory=dict)
    """Some vocabularies, such as T5's, also hold their special tokens as ordinary pieces. These are their letters."""
    fingerprint: str = ""
    """That of the encoder that parses special tokens: it is the same tokenizer."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each document's tokens as uint32, between `prefix` and `suffix`."""
        documents = super().encode(texts)
        return [self._spell_out(tokens) for tokens in documents] if self.spellings else documents

    def _spell_out(self, tokens: np.ndarray) -> np.ndarray:
        inner = tokens[len(self.prefix) : len(tokens) - len(self.suffix)].tolist()
        if self.spellings.keys().isdisjoint(inner):
            return tokens
        spelled = [letter for token in inner for letter in self.spellings.get(token, [token])]
        return np.array([*self.prefix, *spelled, *self.suffix], np.uint32)


def as_plain_text(encoder: BatchEncoder, folder: Path) -> PlainTextEncoder:
    """The encoder of the tokenizer in `folder`, for text that holds no real special tokens.

    Added tokens that are not special, such as `<think>` or a run of spaces, stay single tokens.
    """
    layout, ordinary = json.loads(encoder.tokenizer.to_str()), _ordinary_added_tokens(folder)
    for token in layout["added_tokens"]:  # TorchTitan marks them all as special
        token["special"] = token["special"] and token["content"] not in ordinary
    tokenizer = Tokenizer.from_str(json.dumps(layout))
    tokenizer.encode_special_tokens = True  # which means: as ordinary text

    def pieces(text: str) -> list[int]:
        return [token.id for token in tokenizer.model.tokenize(text)]

    unknown = layout["model"].get("unk_id"), tokenizer.token_to_id(layout["model"].get("unk_token") or "")
    spellings = {
        token["id"]: [piece for letter in token["content"] for piece in pieces(letter)]
        for token in layout["added_tokens"]
        if token["special"] and token["id"] not in unknown and pieces(token["content"]) == [token["id"]]
    }
    return PlainTextEncoder(
        tokenizer,
        encoder.prefix,
        encoder.suffix,
        encoder.bos_id,
        encoder.eos_id,
        spellings,
        encoder.fingerprint,
    )


def _ordinary_added_tokens(folder: Path) -> set[str]:
    """Those that the tokenizer's files do not call special, and that have no role such as `eos_token`."""
    layout, config = read_settings(folder, "tokenizer.json"), read_settings(folder)
    added = [*layout.get("added_tokens", []), *config.get("added_tokens_decoder", {}).values()]
    is_special = {token["content"]: token.get("special", True) for token in added}
    roles = [
        value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)
    ]
    with_role = {role if isinstance(role, str) else role.get("content") for role in roles}
    return {content for content, special in is_special.items() if not special} - with_role
