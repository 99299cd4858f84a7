"""A fixed set of held-out sequences, the same on any number of ranks."""

import glob
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.stream import CHUNK
from torchtitan_tst.data.shards.formats import Shard
from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.data.text.background import map_ahead
from torchtitan_tst.data.text.documents import BrokenRecord, BrokenRecords, batched, read_documents
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.data.text.text_file import TextFile
from torchtitan_tst.errors import UsageError

MISSING = -100
MAX_TEXT_TOKENS = 2**28


class TooFewTokens(UsageError):
    """The held-out data does not fill one sequence."""


class ValidationSequences:
    """Yields int64 `(batch_size, seq_len + 1)`, as often on every rank. Missing sequences are all -100.

    Text is tokenized once, into a temporary file, and follows the shards. `limit` sequences are spread evenly
    over the tokens, though no more text is read than would fill them.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        texts: Iterable[str] | None,
        encoder: Encoder,
        *,
        vocab_size: int,
        seq_len: int,
        batch_size: int,
        limit: int | None,
        rank: int,
        ranks: int,
    ) -> None:
        self._width, self._batch_size, self._ranks, self._vocab_size = (
            seq_len + 1,
            batch_size,
            ranks,
            vocab_size,
        )
        if texts is not None:
            shards = [
                *shards,
                _spill(texts, encoder, self._temporary_file("tokens"), limit and limit * self._width),
            ]
        self._shards = ShardSet(shards, vocab_size, open_files=1)
        available = self._shards.tokens // self._width
        if not available:
            raise TooFewTokens(
                f"The validation data has {self._shards.tokens:,} tokens, and one sequence needs {self._width:,}. "
                "Hold out more, or lower validation.seq_len."
            )
        self.sequences = min(available, limit or available)
        self._starts: Sequence[int] = [
            n * available // self.sequences * self._width for n in range(rank, self.sequences, ranks)
        ]

    def __len__(self) -> int:
        return -(-self.sequences // (self._batch_size * self._ranks))

    def __iter__(self) -> Iterator[torch.Tensor]:
        for start in range(0, len(self) * self._batch_size, self._batch_size):
            batch = np.full((self._batch_size, self._width), MISSING, np.int64)
            for first, sequence in zip(self._starts[start : start + self._batch_size], batch, strict=False):
                self._shards.read(first, sequence)
            yield torch.from_numpy(batch)

    def text_bytes(self, decode: Callable[[list[int]], str]) -> int:
        """The size in UTF-8 of the text that this rank's targets spell."""
        targets = (sequence[1:].tolist() for batch in self for sequence in batch if sequence[0] != MISSING)
        # A character that a sequence's edge cuts in two is left out.
        return sum(len(decode(ids).strip("\ufffd").encode()) for ids in targets)

    def keep_locally(self) -> None:
        """Copy this rank's share to a temporary file. A validation then cannot be held up by a file server."""
        path, sequence = self._temporary_file("share"), np.empty(self._width, np.int64)
        try:
            with path.open("wb") as file:
                for first in self._starts:
                    self._shards.read(first, sequence)
                    file.write(sequence.astype(np.uint32).data)
        except OSError as error:
            raise UsageError(
                f"Cannot copy the validation tokens to {path}: {error.strerror}. Lower validation.steps, or set TMPDIR."
            ) from error
        tokens = len(self._starts) * self._width
        self._shards = ShardSet([Shard(path, np.dtype(np.uint32), tokens)], self._vocab_size)
        self._starts = range(0, tokens, self._width)
        self._shards.read(0, sequence[:tokens])  # which keeps it open, should the temporary folder be cleaned

    def _temporary_file(self, name: str) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="tst-validation-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder / name


def short_names(entries: Sequence[str]) -> list[str]:
    """The end of each path that tells it from the others, so that moving the data leaves its metrics' names alone."""
    paths = [Path(os.path.abspath(entry)).parts[1:] for entry in entries]

    def name(parts: tuple[str, ...]) -> str:
        for length in range(1, len(parts)):
            end = parts[-length:]
            if not glob.has_magic(end[0]) and sum(other[-length:] == end for other in paths) == 1:
                return "/".join(end)
        return "/".join(parts)

    return [name(parts) for parts in paths]


def held_out_texts(files: Sequence[TextFile], data: Data) -> Iterator[str]:
    """The documents of some text files, in order."""
    broken = BrokenRecords()
    for file in files:
        for text in read_documents(file, data.text_field, skip_broken=data.skip_broken_records):
            if text:
                yield text
            elif isinstance(text, BrokenRecord):
                broken.add(text)


def _spill(texts: Iterable[str], encoder: Encoder, path: Path, limit: int | None) -> Shard:
    count = 0
    with path.open("wb") as file, closing(map_ahead(encoder.encode, batched(texts, len, CHUNK))) as chunks:
        for documents in chunks:
            tokens = np.concatenate(documents).astype(np.uint32)[: limit - count if limit else None]
            file.write(tokens.data)
            count += len(tokens)
            if count == limit:
                break
            if count > MAX_TEXT_TOKENS:
                raise UsageError(
                    f"The validation text has over {MAX_TEXT_TOKENS:,} tokens. Set validation.steps to read "
                    "less of it, or run `tst tokenize` on it."
                )
    return Shard(path, np.dtype(np.uint32), count)
