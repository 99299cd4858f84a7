"""One unit of `tst tokenize`'s work: a few input files, made into shards that survive a kill."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_tst.data import budget
from torchtitan_tst.data.receipts import Receipt
from torchtitan_tst.data.shards.formats import open_shard
from torchtitan_tst.data.shards.manifest import EXTENDING
from torchtitan_tst.data.shards.megatron import ShardWriter
from torchtitan_tst.data.spread import digest
from torchtitan_tst.data.text.background import map_ahead
from torchtitan_tst.data.text.documents import BrokenRecord, BrokenRecords, batched, read_documents
from torchtitan_tst.data.text.encoder import BatchEncoder, Encoder
from torchtitan_tst.data.text.plain_text import as_plain_text
from torchtitan_tst.data.text.text_file import TextFile
from torchtitan_tst.data.text.tokenizer_folder import load_encoder
from torchtitan_tst.errors import UsageError

_BATCH = 2**20
_MIN_PART_BYTES = 2**23
_MAX_PARTS = 4096

logger = logging.getLogger(__name__)

Advance = Callable[[int, int], None]
"""Is told the work newly done, in the units of `Part.work`, and the tokens newly written."""


@dataclass(frozen=True)
class Job:
    """The output folders and settings that all parts of one `tst tokenize` command share."""

    folders: tuple[Path, ...]
    """For training, and then for validation if any is held out."""
    tokenizer: Path
    text_field: str
    validation_fraction: float
    shard_tokens: int
    parse_special_tokens: bool
    skip_broken_records: bool
    max_tokens: int | None
    samples_whole_files: bool
    """Under `max_tokens`: whether documents come from all through each file, or from its start."""
    has_manifest: bool
    """The folders have been finished before, so the shards that they have must stay as they are."""

    def load_encoder(self) -> BatchEncoder:
        """The tokenizer, reading special tokens in text as this job does."""
        encoder = load_encoder(self.tokenizer)
        return encoder if self.parse_special_tokens else as_plain_text(encoder, self.tokenizer)


@dataclass(frozen=True)
class Part:
    """A few input files that are tokenized together. A saved receipt lets the work resume after a kill."""

    number: int
    files: Sequence[TextFile]
    quota: int | None = None
    """The most tokens to write for training, those of earlier commands included."""

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(file.size for file in self.files)

    @property
    def work(self) -> int:
        """For showing progress: the quota, or else the bytes."""
        return self.size if self.quota is None else self.quota

    def stamp(self) -> str:
        """A digest that changes when a file is written or moved. An address on the hub includes its revision."""
        stamps = [(size := file.local_size, size and os.stat(file.path).st_mtime_ns) for file in self.files]
        return digest([[file.path for file in self.files], stamps])

    def is_done(self, receipt: Receipt | None) -> bool:
        """Whether the part has nothing more to give."""
        if receipt is None:
            return self.quota == 0
        return receipt.finished or (
            self.quota is not None and self.quota <= max(receipt.full_at, receipt.tokens)
        )

    def has_same_input(self, receipt: Receipt) -> bool:
        """Whether the files hold what they did. They are read only if they have been copied or touched."""
        if receipt.inputs == self.stamp():
            return True
        return receipt.content is not None and receipt.content == self._content(receipt.sampled)

    def run(self, job: Job, encoder: Encoder, advance: Advance) -> None:
        """Make again any shard of the part that has been lost, and write what is left of it."""
        out = job.folders[0]
        receipt = Receipt.read(out, self.number)
        if receipt and not self.has_same_input(receipt):
            if job.has_manifest:
                raise changed_input(out)
            receipt = self._new_receipt(job)
            receipt.write(out, self.number)
        elif receipt and receipt.inputs != (stamp := self.stamp()):
            receipt.inputs = stamp
            receipt.write(out, self.number)
        if receipt:
            self._remake(job, encoder, receipt, lost_shards(job, receipt))
        if self.is_done(receipt):
            advance(self.work, 0)
        else:
            _PartWriter(self, job, encoder, receipt or self._new_receipt(job), advance).write()

    def records(
        self, job: Job, low: float, high: float, start: int, progress: Callable[[TextFile, int], None]
    ) -> Iterator[tuple[int, str]]:
        """The numbers and texts that a pass takes, from record `start` on. `progress` is told a file's bytes done."""

        def texts() -> Iterator[str]:
            for file in self.files:
                yield from read_documents(
                    file, job.text_field, partial(progress, file), skip_broken=job.skip_broken_records
                )
                progress(file, file.size)

        records = islice(enumerate(texts()), start, None)
        if (low, high) == (0, 1):
            return records
        return (record for record in records if low <= budget.place_of(record[0]) < high)

    def _remake(self, job: Job, encoder: Encoder, receipt: Receipt, lost: list[dict[str, Any]]) -> None:
        """Write lost shards exactly as they were. Each holds the next so many documents of its side of the split."""
        job = replace(job, skip_broken_records=True)  # as the command that passed them must have
        for side, folder in enumerate(job.folders):
            texts = (
                text
                for low, high in receipt.passes
                for _, text in self.records(job, low, high, 0, lambda file, done: None)
                if text and _held_out(text, job.validation_fraction) == side
            )
            to_skip = 0
            for shard in (shard for shard in receipt.shards if shard["folder"] == side):
                if shard not in lost:
                    to_skip += shard["documents"]
                    continue
                logger.warning(f"{folder / shard['name']} is missing or damaged. Making it again.")
                writer = ShardWriter(folder / shard["name"], encoder.vocab_size)
                own, to_skip = islice(texts, to_skip, to_skip + shard["documents"]), 0
                for documents in map_ahead(encoder.encode, batched(own, len, _BATCH)):
                    writer.add(documents)
                if writer.tokens != shard["tokens"]:
                    raise changed_input(job.folders[0])
                writer.finish()

    def _new_receipt(self, job: Job) -> Receipt:
        sampled = self.quota is not None and not job.samples_whole_files  # the rest may never be read
        return Receipt(self.stamp(), self._content(sampled), sampled, bounds=[], records=None)

    def _content(self, sampled: bool) -> str:
        return digest([file.sampled_digest() if sampled else file.whole_digest() for file in self.files])


class _PartWriter:
    """Takes a part's documents until they end or its quota is full."""

    def __init__(self, part: Part, job: Job, encoder: Encoder, receipt: Receipt, advance: Advance) -> None:
        self.part, self.job, self.encoder, self.receipt, self.advance = part, job, encoder, receipt, advance
        self.tokens, self.shown, self.broken = receipt.tokens, 0, BrokenRecords()
        self.bytes_read = dict.fromkeys(part.files, 0)
        self.writers = self._new_writers()

    def write(self) -> None:
        receipt, quota = self.receipt, self.part.quota
        while not self.part.is_done(receipt):
            if receipt.records is None:
                bound, taken = 1.0, max(receipt.bounds, default=0.0)
                if quota and self.job.samples_whole_files:
                    bound = budget.next_pass(taken, self.tokens, quota, self.part.size)
                receipt.bounds, receipt.records = [*receipt.bounds, bound], 0
            if self._read_pass(receipt.records):
                receipt.records, receipt.finished = None, receipt.bounds[-1] == 1
            else:
                receipt.full_at = quota or 0
        self._publish()
        self.advance(self.part.work - self.shown, 0)

    def _read_pass(self, start: int) -> bool:
        """Returns False if the quota ended it early."""

        def encode(batch: list[tuple[int, str]]) -> tuple[list[tuple[int, str]], list[np.ndarray]]:
            return batch, self.encoder.encode([text for _, text in batch if text])

        size = min(_BATCH, self.part.quota or _BATCH)  # what is tokenized ahead of a full quota is wasted
        records = self.part.records(self.job, *self.receipt.passes[-1], start, self.bytes_read.__setitem__)
        batches = batched(records, lambda record: len(record[1]), size)
        with closing(map_ahead(encode, batches)) as encoded:
            return all(self._add(batch, iter(documents)) for batch, documents in encoded)

    def _add(self, batch: list[tuple[int, str]], documents: Iterator[np.ndarray]) -> bool:
        """Write a batch's documents. Returns False if one did not fit the quota."""
        receipt, quota, fits = self.receipt, self.part.quota, True
        sides: list[list[np.ndarray]] = [[] for _ in self.writers]
        for number, text in batch:
            if text:
                tokens, held_out = next(documents), _held_out(text, self.job.validation_fraction)
                total = self.tokens if held_out else self.tokens + len(tokens)
                if not (fits := total <= (quota or math.inf)):
                    break
                sides[held_out].append(tokens)
                self.tokens = total
            elif isinstance(text, BrokenRecord):
                receipt.broken += 1
                self.broken.add(text)
            else:
                receipt.empty += 1
            receipt.records = number + 1
        for writer, side in zip(self.writers, sides, strict=True):
            writer.add(side)
        done = self.tokens if quota else sum(self.bytes_read.values())
        done = min(max(done, self.shown), self.part.work)
        self.advance(done - self.shown, sum(len(tokens) for side in sides for tokens in side))
        self.shown = done
        if sum(writer.tokens for writer in self.writers) >= self.job.shard_tokens:
            self._publish()
            self.writers = self._new_writers()
        return fits

    def _new_writers(self) -> list[ShardWriter]:
        name = f"part-{self.part.number:05}-{self.receipt.rounds:04}.bin"
        return [ShardWriter(folder / name, self.encoder.vocab_size) for folder in self.job.folders]

    def _publish(self) -> None:
        for folder, writer in enumerate(self.writers):
            if self.job.has_manifest:  # a command that asked for less may have removed the mark
                (self.job.folders[folder] / EXTENDING).touch()
            writer.finish()
            if writer.tokens:
                counts = {"tokens": writer.tokens, "documents": len(writer.lengths)}
                self.receipt.shards.append({"folder": folder, "name": writer.path.name, **counts})
        self.receipt.rounds += 1
        self.receipt.write(self.job.folders[0], self.part.number)


def split_into_parts(files: Sequence[TextFile]) -> list[Part]:
    """Small files are grouped, so that a million of them do not become a million shards."""
    target = max(_MIN_PART_BYTES, sum(file.local_size or 0 for file in files) // _MAX_PARTS)
    groups = batched(files, lambda file: target if file.hub_id else file.size, target)
    return [Part(number, group) for number, group in enumerate(groups)]


def lost_shards(job: Job, receipt: Receipt) -> list[dict[str, Any]]:
    """Those of a receipt's shards that are missing or damaged."""
    return [
        shard
        for shard in receipt.shards
        if not is_whole(job.folders[shard["folder"]] / shard["name"], shard["tokens"])
    ]


def changed_input(folder: Path) -> UsageError:
    """The error for a finished folder, which runs may be reading, when a command would put other tokens into it."""
    return UsageError(
        f"{folder} holds tokens from other input or settings. If you have changed an input file since, put it back. "
        "Otherwise choose another folder, or delete this one."
    )


def is_whole(shard: Path, tokens: int) -> bool:
    """Whether a shard and its index are there, and hold so many tokens."""
    try:
        return open_shard(shard, None).tokens == tokens
    except UsageError as error:
        if error.__cause__ and not isinstance(error.__cause__, FileNotFoundError):
            raise  # a file that cannot be read just now is not lost
        return False


def _held_out(text: str, fraction: float) -> bool:
    """Decided by the text alone, so that copies of a document never land on both sides."""
    return (
        bool(fraction) and int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) < fraction * 2**64
    )
