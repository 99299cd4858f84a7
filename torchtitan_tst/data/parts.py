"""One unit of `tst tokenize`'s work: a few input files, made into shards that survive a kill."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from hashlib import blake2b, sha256
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_tst.data.shards.manifest import PROGRESS
from torchtitan_tst.data.shards.megatron import ShardWriter
from torchtitan_tst.data.text.background import map_ahead
from torchtitan_tst.data.text.documents import TextFile, batched, read_documents
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.files import write_json

_BATCH = 2**20
_MIN_PART_BYTES = 2**23
_MAX_PARTS = 4096


@dataclass(frozen=True)
class Job:
    """The output folders and settings that all parts of one `tst tokenize` command share."""

    folders: tuple[Path, ...]
    """For training, and then for validation if any is held out."""
    text_field: str
    validation_fraction: float
    shard_tokens: int


@dataclass
class Receipt:
    """What a part has finished. It is rewritten after each shard."""

    inputs: str
    records: int = 0
    """Read so far, the empty ones included."""
    empty: int = 0
    rounds: int = 0
    shards: list[dict[str, Any]] = field(default_factory=list)
    """Each one's `folder` (an index into the job's), `name`, `tokens` and `documents`."""
    finished: bool = False


@dataclass(frozen=True)
class Part:
    """A few input files that are tokenized together. A saved receipt lets the work resume after a kill."""

    number: int
    files: Sequence[TextFile]

    @property
    def size(self) -> int:
        """For showing progress: bytes, with a file on the hub counted as one."""
        return sum(file.size or 1 for file in self.files)

    def inputs(self) -> str:
        """A digest that changes when a file does. An address on the hub includes its revision."""
        stamps = [(file.size, file.size and os.stat(file.path).st_mtime_ns) for file in self.files]
        return digest([[file.path for file in self.files], stamps])

    def receipt(self, job: Job) -> Receipt:
        """The saved one, or a blank one if the part is new or its files have changed."""
        path, inputs = self._receipt_path(job), self.inputs()
        saved = Receipt(**json.loads(path.read_bytes())) if path.exists() else None
        return saved if saved and saved.inputs == inputs else Receipt(inputs)

    def run(self, job: Job, encoder: Encoder, advance: Callable[[int, int], None]) -> None:
        """Write what is left of the part. `advance` is told the bytes and tokens newly done."""
        receipt = self.receipt(job)
        if receipt.finished:
            advance(self.size, 0)
            return
        done = dict.fromkeys(self.files, 0)

        def documents() -> Iterator[str]:
            for file in self.files:
                yield from read_documents(file, job.text_field, partial(done.__setitem__, file))
                done[file] = file.size or 1

        def encode(texts: list[str]) -> tuple[int, list[list[np.ndarray]]]:
            splits: list[list[str]] = [[] for _ in job.folders]
            for text in filter(None, texts):
                splits[_held_out(text, job.validation_fraction)].append(text)
            return len(texts), [encoder.encode(split) for split in splits]

        writers, shown = self._writers(job, encoder, receipt), 0
        for records, splits in map_ahead(
            encode, batched(islice(documents(), receipt.records, None), len, _BATCH)
        ):
            for writer, split in zip(writers, splits, strict=True):
                writer.add(split)
            receipt.records += records
            receipt.empty += records - sum(map(len, splits))
            now = sum(min(count, file.size or 0) for file, count in done.items())
            advance(now - shown, sum(len(tokens) for split in splits for tokens in split))
            shown = now
            if sum(writer.tokens for writer in writers) >= job.shard_tokens:
                self._publish(job, writers, receipt)
                writers = self._writers(job, encoder, receipt)
        receipt.finished = True
        self._publish(job, writers, receipt)
        advance(self.size - shown, 0)

    def _writers(self, job: Job, encoder: Encoder, receipt: Receipt) -> list[ShardWriter]:
        name = f"part-{self.number:05}-{receipt.rounds:04}.bin"
        return [ShardWriter(folder / name, encoder.vocab_size) for folder in job.folders]

    def _publish(self, job: Job, writers: list[ShardWriter], receipt: Receipt) -> None:
        for folder, writer in enumerate(writers):
            writer.finish()
            if writer.tokens:
                counts = {"tokens": writer.tokens, "documents": len(writer.lengths)}
                receipt.shards.append({"folder": folder, "name": writer.path.name, **counts})
        receipt.rounds += 1
        write_json(self._receipt_path(job), asdict(receipt))

    def _receipt_path(self, job: Job) -> Path:
        return job.folders[0] / PROGRESS / f"part-{self.number:05}.json"


def split_into_parts(files: Sequence[TextFile]) -> list[Part]:
    """Small files are grouped, so that a million of them do not become a million shards."""
    target = max(_MIN_PART_BYTES, sum(file.size or 0 for file in files) // _MAX_PARTS)
    groups = batched(files, lambda file: target if file.size is None else file.size, target)
    return [Part(number, group) for number, group in enumerate(groups)]


def digest(value: Any) -> str:
    """A hash of a JSON-serializable value, as 16 hexadecimal digits."""
    return sha256(json.dumps(value).encode()).hexdigest()[:16]


def _held_out(text: str, fraction: float) -> bool:
    """Decided by the text alone, so that copies of a document never land on both sides."""
    return (
        bool(fraction) and int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) < fraction * 2**64
    )
