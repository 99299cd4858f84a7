"""Find and check a run's data once. One rank does it and tells the others, which then open only what they read."""

import os
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from pathlib import Path

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.overlap import Contents, overlap_warnings
from torchtitan_tst.data.loading.stream import CHUNK
from torchtitan_tst.data.loading.weights import check_weights
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.shards.checks import check_shards
from torchtitan_tst.data.shards.formats import Shard
from torchtitan_tst.data.shards.manifest import TokenFolder
from torchtitan_tst.data.spread import digest
from torchtitan_tst.data.text.documents import batched, read_documents
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.data.text.files import Listing, find_data, split_warnings
from torchtitan_tst.data.text.repeats import (
    copy_warnings,
    real_paths,
    record_digests,
    refuse_repeats,
    refuse_twins,
)
from torchtitan_tst.data.text.text_file import TextFile, sampled_digests
from torchtitan_tst.errors import UsageError


@dataclass(frozen=True)
class Found:
    """The checked files of some entries. A source to train on has either shards or text."""

    name: str
    shards: list[Shard]
    files: list[TextFile]
    fingerprint: str
    """Of the shards' content, or of the text files' names and sizes."""
    sampled: str
    """A digest of samples of the files, or of the hub's hashes."""
    tokens: int | None
    """An epoch's size: exact for shards, and an estimate for text that is trained on."""


@dataclass(frozen=True)
class Survey:
    """What `[data]` names, as found at the start of a launch."""

    train: list[Found]
    """One source for each entry of `data.train` if there are weights, and else one for them all."""
    validation: Found | None
    pins: Pins
    parses_special_tokens: bool
    warnings: list[str]
    validation_entries: list[Found] = field(default_factory=list)
    """Each entry of `data.validation` by itself, if there are several."""


def survey_data(
    data: Data, encoder: Encoder, vocab_size: int, *, begun: Pins | None = None, validates: bool = True
) -> Survey:
    """Raises `UsageError` for data that cannot be read as named. `begun` has the pins of a run that is resuming."""
    check_weights(data)
    surveyor = _Surveyor(data, encoder, vocab_size, begun)
    groups = [[entry] for entry in data.train] if data.weights else [data.train] if data.train else []
    trained, held_out = Contents(), Contents()
    train = [surveyor.find("data.train", group, trained) for group in groups]
    refuse_repeats(trained.paths, "data.train")
    surveyor.warnings += split_warnings(data.train)
    validation, entries = None, []
    if validates and data.validation:
        validation = surveyor.find("data.validation", data.validation, held_out)
        surveyor.warnings += overlap_warnings(trained, held_out)
        if len(data.validation) > 1:
            again = _Surveyor(data, encoder, vocab_size, surveyor.pins)  # whose warnings would be repeats
            entries = [again.find("data.validation", [entry], Contents()) for entry in data.validation]
    pins = surveyor.pins
    if pins.version_1 and not data.parse_special_tokens and any(source.files for source in train):
        surveyor.warnings.append(
            "This run began by reading special tokens in its text as those tokens, and keeps to that. Set "
            "data.parse_special_tokens = true to say so."
        )
    parses_special_tokens = data.parse_special_tokens or pins.version_1
    return Survey(train, validation, pins, parses_special_tokens, surveyor.warnings, entries)


def find_held_out(setting: str, entries: Sequence[str], data: Data, encoder: Encoder) -> Found:
    """Check some entries as `data.validation` would be, outside a run. Errors name `setting`."""
    return _Surveyor(data, encoder, encoder.vocab_size, None).find(setting, entries, Contents())


class _Surveyor:
    def __init__(self, data: Data, encoder: Encoder, vocab_size: int, begun: Pins | None) -> None:
        self.data, self.encoder, self.vocab_size, self.begun = data, encoder, vocab_size, begun
        self.pins = deepcopy(begun) or Pins()
        self.warnings: list[str] = []

    def find(self, setting: str, entries: Sequence[str], contents: Contents) -> Found:
        """Check the files of some entries, and add them to `contents`."""
        training, name, listing = setting == "data.train", ", ".join(entries), Listing()
        for entry in entries:
            try:
                found = find_data(entry, self.pins, training=training)
            except UsageError as error:
                raise UsageError(f"{setting}: {error}") from error
            listing.add(found)
            contents.paths += (paths := [*_real_paths(found.shards), *real_paths(found.texts)])
            if entry in self.data.train and entry in self.data.validation:
                contents.meant.update(paths)
        items, files = listing.shards, listing.texts
        if training and items and files:
            raise UsageError("data.train mixes token shards with text. Set data.weights, one for each entry.")
        if not self.pins.version_1:
            refuse_twins(files)
        digests = sampled_digests(files)
        self.warnings += [*listing.notes, *copy_warnings(record_digests(digests))]
        contents.texts |= {value: file.path for file, value in digests.items() if file.size}
        if not items:
            names = [
                self.data.text_field,
                *((os.path.basename(file.path), file.local_size) for file in files),
            ]
            fingerprint = sha256(repr(names).encode()).hexdigest()[:16]
            tokens = self._estimate_tokens(name, files) if training else None
            return Found(name, [], files, fingerprint, digest([*digests.values()]), tokens)
        checked = check_shards(items, self.data, self.encoder, self.vocab_size, self.begun)
        self.warnings += [*checked.notes, *copy_warnings(checked.digests)]
        contents.shards |= {value: path for path, value in checked.digests.items()}
        contents.folders += [item for item in items if isinstance(item, TokenFolder)]
        tokens = sum(shard.tokens for shard in checked.shards)
        return Found(name, checked.shards, files, checked.fingerprint, checked.sampled, tokens)

    def _estimate_tokens(self, name: str, files: Sequence[TextFile]) -> int:
        """Scales the tokens of the first documents by the bytes on disk. It also meets a wrong field early."""
        text_field, done = self.data.text_field, dict.fromkeys(files, 0)

        def documents() -> Iterator[str]:
            for file in files:
                progress = partial(done.__setitem__, file)
                yield from filter(
                    None,
                    read_documents(file, text_field, progress, skip_broken=self.data.skip_broken_records),
                )
                done[file] = file.size

        sample = next(batched(documents(), len, 2 * CHUNK), None)
        if sample is None:
            raise UsageError(f"data.train: {name} holds no text in the field {text_field!r}.")
        tokens = sum(map(len, self.encoder.encode(sample)))
        return round(tokens * sum(file.size for file in files) / max(1, sum(done.values())))


def _real_paths(items: Iterable[Path | TokenFolder]) -> Iterator[str]:
    """With links followed, though only to a tokenized folder, and not to each of its shards."""
    for item in items:
        if isinstance(item, TokenFolder):
            folder = os.path.realpath(item.path)
            yield from (f"{folder}/{name}" for name in item.shards)
        else:
            yield os.path.realpath(item)
