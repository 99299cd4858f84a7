"""One unit of `tst tokenize`'s work: a few input files, made into shards that survive a kill."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_tst.data import budget
from torchtitan_tst.data.shards.formats import open_shard
from torchtitan_tst.data.shards.manifest import PROGRESS
from torchtitan_tst.data.shards.megatron import ShardWriter
from torchtitan_tst.data.spread import digest
from torchtitan_tst.data.text.background import map_ahead
from torchtitan_tst.data.text.documents import BrokenRecord, BrokenRecords, batched, read_documents
from torchtitan_tst.data.text.encoder import BatchEncoder, Encoder
from torchtitan_tst.data.text.plain_text import as_plain_text
from torchtitan_tst.data.text.text_file import TextFile
from torchtitan_tst.data.text.tokenizer_folder import load_encoder
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_json

_BATCH = 2**20
_MIN_PART_BYTES = 2**23
_MAX_PARTS = 4096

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

    def load_encoder(self) -> BatchEncoder:
        """The tokenizer, reading special tokens in text as this job does."""
        encoder = load_encoder(self.tokenizer)
        return encoder if self.parse_special_tokens else as_plain_text(encoder, self.tokenizer)


@dataclass
class Receipt:
    """What a part has finished. It is rewritten after each shard.

    A part is read in one pass, or under `--max-tokens` in several. A pass takes the records whose `budget.place_of`
    is at least `low` and below `high`.
    """

    inputs: str
    """A digest of the files' paths, sizes and times, which spares reading them while it stays the same."""
    content: str | None = None
    """A digest of the files' bytes, or if `sampled` of some of them. Version 1 has none."""
    sampled: bool = False
    low: float = 0.0
    high: float = 1.0
    records: int = 0
    """Passed so far in this pass, taken or not."""
    empty: int = 0
    broken: int = 0
    rounds: int = 0
    shards: list[dict[str, Any]] = field(default_factory=list)
    """Each one's `folder` (an index into the job's), `name`, `tokens` and `documents`."""
    full_at: int = 0
    """The last quota into which the next document did not fit."""
    finished: bool = False
    """Every record has been taken."""

    @property
    def tokens(self) -> int:
        """Those for training."""
        return sum(shard["tokens"] for shard in self.shards if shard["folder"] == 0)

    def is_done(self, quota: int | None) -> bool:
        """Whether the part has nothing more to give under a quota of tokens."""
        return self.finished or (quota is not None and quota <= max(self.full_at, self.tokens))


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

    def saved_receipt(self, job: Job) -> Receipt | None:
        """The receipt as it was last written, if it has been."""
        path = self._receipt_path(job)
        return Receipt(**json.loads(path.read_bytes())) if path.exists() else None

    def has_same_input(self, job: Job, receipt: Receipt) -> bool:
        """Whether the files hold what they did. If they were only copied or touched, the receipt is told so."""
        if receipt.inputs == (stamp := self.stamp()):
            return True
        if receipt.content is None or receipt.content != self._content(receipt.sampled):
            return False
        receipt.inputs = stamp
        self.save(job, receipt)
        return True

    def valid_receipt(self, job: Job) -> Receipt | None:
        """The saved one, unless the files have changed or a shard that it lists has been lost."""
        receipt = self.saved_receipt(job)
        if receipt is None or not self.has_same_input(job, receipt):
            return None
        paths = {job.folders[shard["folder"]] / shard["name"]: shard["tokens"] for shard in receipt.shards}
        return receipt if all(is_whole(path, tokens) for path, tokens in paths.items()) else None

    def run(self, job: Job, encoder: Encoder, advance: Advance) -> None:
        """Write what is left of the part."""
        receipt = self.valid_receipt(job)
        if receipt is None:
            self._receipt_path(job).unlink(missing_ok=True)
        if self.quota == 0 or (receipt and receipt.is_done(self.quota)):
            advance(self.work, 0)
            return
        if receipt is None:
            sampled = self.quota is not None and not job.samples_whole_files  # the rest may never be read
            receipt = Receipt(self.stamp(), self._content(sampled), sampled, high=0.0)
        _PartWriter(self, job, encoder, receipt, advance).write()

    def save(self, job: Job, receipt: Receipt) -> None:
        """Replace the part's receipt."""
        write_json(self._receipt_path(job), asdict(receipt))

    def _content(self, sampled: bool) -> str:
        return digest([file.sampled_digest() if sampled else file.whole_digest() for file in self.files])

    def _receipt_path(self, job: Job) -> Path:
        return job.folders[0] / PROGRESS / f"part-{self.number:05}.json"


class _PartWriter:
    """Takes a part's documents until they end or its quota is full."""

    def __init__(self, part: Part, job: Job, encoder: Encoder, receipt: Receipt, advance: Advance) -> None:
        self.part, self.job, self.encoder, self.receipt, self.advance = part, job, encoder, receipt, advance
        self.tokens, self.shown, self.broken = receipt.tokens, 0, BrokenRecords()
        self.bytes_read = dict.fromkeys(part.files, 0)
        self.writers = self._new_writers()

    def write(self) -> None:
        receipt, quota = self.receipt, self.part.quota
        while not receipt.is_done(quota):
            if receipt.low == receipt.high:
                receipt.high = 1.0
                if quota and self.job.samples_whole_files:
                    receipt.high = budget.next_pass(receipt.low, self.tokens, quota, self.part.size)
            if self._read_pass():
                receipt.low, receipt.records, receipt.finished = receipt.high, 0, receipt.high == 1
            else:
                receipt.full_at = quota or 0
        self._publish()
        self.advance(self.part.work - self.shown, 0)

    def _read_pass(self) -> bool:
        """Returns False if the quota ended it early."""

        def encode(batch: list[tuple[int, str]]) -> tuple[list[tuple[int, str]], list[np.ndarray]]:
            return batch, self.encoder.encode([text for _, text in batch if text])

        size = min(_BATCH, self.part.quota or _BATCH)  # what is tokenized ahead of a full quota is wasted
        batches = batched(self._records(), lambda record: len(record[1]), size)
        with closing(map_ahead(encode, batches)) as encoded:
            return all(self._add(batch, iter(documents)) for batch, documents in encoded)

    def _records(self) -> Iterator[tuple[int, str]]:
        job, low, high = self.job, self.receipt.low, self.receipt.high

        def texts() -> Iterator[str]:
            for file in self.part.files:
                progress = partial(self.bytes_read.__setitem__, file)
                yield from read_documents(file, job.text_field, progress, skip_broken=job.skip_broken_records)
                progress(file.size)

        records = islice(enumerate(texts()), self.receipt.records, None)
        if (low, high) == (0, 1):
            return records
        return (record for record in records if low <= budget.place_of(record[0]) < high)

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
            writer.finish()
            if writer.tokens:
                counts = {"tokens": writer.tokens, "documents": len(writer.lengths)}
                self.receipt.shards.append({"folder": folder, "name": writer.path.name, **counts})
        self.receipt.rounds += 1
        self.part.save(self.job, self.receipt)


def split_into_parts(files: Sequence[TextFile]) -> list[Part]:
    """Small files are grouped, so that a million of them do not become a million shards."""
    target = max(_MIN_PART_BYTES, sum(file.local_size or 0 for file in files) // _MAX_PARTS)
    groups = batched(files, lambda file: target if file.hub_id else file.size, target)
    return [Part(number, group) for number, group in enumerate(groups)]


def with_quotas(parts: Sequence[Part], written: dict[str, int], max_tokens: int) -> list[Part]:
    """The parts with their shares of a budget. `written` has the tokens of the shards that the folder has."""
    had = [0] * len(parts)
    for name, tokens in written.items():
        had[int(name.split("-")[1])] += tokens
    quotas = budget.quotas([part.size for part in parts], had, max_tokens)
    return [replace(part, quota=quota) for part, quota in zip(parts, quotas, strict=True)]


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
