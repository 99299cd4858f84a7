"""Open and check the sources that `data.train` names."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.stream import CHUNK, FileTexts, Texts
from torchtitan_tst.data.shards.formats import Shard, open_shard
from torchtitan_tst.data.shards.manifest import finished_manifest
from torchtitan_tst.data.shards.provenance import check_provenance
from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.data.text.documents import TextFile, batched, read_documents
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.data.text.files import find_shards, find_text, on_hub, refuse_repeats
from torchtitan_tst.errors import UsageError

OPEN_FILES = 256
"""Shared among the sources, to stay well under the usual limit of 1,024."""


@dataclass(frozen=True)
class Source:
    """Shards or text to train on, with a fingerprint that shows on resume whether they have changed."""

    name: str
    content: ShardSet | Texts
    fingerprint: str
    tokens: int | None
    """An epoch's size: exact for shards, and an estimate or None for text."""


def open_sources(data: Data, encoder: Encoder, vocab_size: int, rank: int, ranks: int) -> list[Source]:
    """One source for each entry of `data.train` if there are weights, and else one for them all."""
    _check_weights(data)
    groups = [[entry] for entry in data.train] if data.weights else [data.train]
    found = [find_all("data.train", entries) for entries in groups]
    paths = [path for shards, texts in found for path in _paths(shards, texts)]
    refuse_repeats(paths, "data.train")
    _refuse_leak(data, paths)
    sources = []
    for number, (entries, (shard_paths, files)) in enumerate(zip(groups, found, strict=True)):
        name = ", ".join(entries)
        if shard_paths and files:
            raise UsageError("data.train mixes token shards with text. Set data.weights, one for each entry.")
        if shard_paths:
            shards = open_shards(shard_paths, data, encoder, vocab_size, max(1, OPEN_FILES // len(groups)))
            sources.append(Source(name, shards, shards.fingerprint(), shards.tokens))
        else:
            texts = FileTexts(name, files, data.text_field, (data.seed, number), rank, ranks)
            listing = [data.text_field, *((os.path.basename(file.path), file.size) for file in files)]
            fingerprint = sha256(repr(listing).encode()).hexdigest()[:16]
            sources.append(Source(name, texts, fingerprint, _estimate_tokens(texts, encoder)))
    return sources


def find_all(setting: str, entries: Iterable[str]) -> tuple[list[Path], list[TextFile]]:
    """The token files and the text files of some entries."""
    shards: list[Path] = []
    texts: list[TextFile] = []
    for entry in entries:
        try:
            if found := find_shards(entry):
                shards += found
            else:
                texts += find_text(entry)
        except UsageError as error:
            raise UsageError(f"{setting}: {error}") from error
    return shards, texts


def open_shards(
    paths: Sequence[Path], data: Data, encoder: Encoder, vocab_size: int, open_files: int
) -> ShardSet:
    """Refuses shards that are truncated, unfinished or from another tokenizer."""
    manifest_of = cache(finished_manifest)
    shards = []
    foreign: dict[Path, list[Shard]] = {}
    for path in paths:
        manifest = manifest_of(path.parent)
        shards.append(shard := open_shard(path, data.dtype))
        if manifest is None:
            if shard.tokens and data.check_tokenizer:
                foreign.setdefault(path.parent, []).append(shard)
            continue
        if manifest.tokenizer["fingerprint"] != encoder.fingerprint:
            raise UsageError(
                f"{path.parent} was made with another tokenizer, {manifest.tokenizer['name']}. Set "
                f'model.hf_assets_path = "{path.parent / "tokenizer"}", or tokenize the text again.'
            )
        if manifest.shards.get(path.name) != shard.tokens:
            raise UsageError(f"{path} is not the shard that its folder's manifest lists. Tokenize it again.")
    limit = id_limit(data, encoder, vocab_size)
    # A folder is taken to have one origin. Checking a spread of them keeps start-up short.
    for group in list(foreign.values())[:: 1 + len(foreign) // 32]:
        check_provenance(ShardSet(group, limit, 1), encoder)
    opened = ShardSet(shards, limit, open_files)
    if not opened.tokens:
        raise UsageError(f"{paths[0]} holds no tokens.")
    return opened


def id_limit(data: Data, encoder: Encoder, vocab_size: int) -> int:
    """A model's vocabulary is often padded, and an id in the padding is another tokenizer's."""
    return min(vocab_size, encoder.vocab_size) if data.check_tokenizer else vocab_size


def _paths(shards: Iterable[Path], texts: Iterable[TextFile]) -> list[str]:
    return [*map(str, shards), *(file.path for file in texts)]


def _check_weights(data: Data) -> None:
    if data.superposition_weights and not data.weights:
        raise UsageError("data.superposition_weights needs data.weights too, for the steps after the switch.")
    for setting, weights in ("weights", data.weights), ("superposition_weights", data.superposition_weights):
        if weights and len(weights) != len(data.train):
            raise UsageError(
                f"data.{setting} has {len(weights)} values and data.train {len(data.train)}. Give one each."
            )
        if weights and not (any(weights) and all(0 <= weight < math.inf for weight in weights)):
            raise UsageError(
                f"data.{setting} is {weights}. Use numbers of 0 or more, and at least one above 0."
            )


def _refuse_leak(data: Data, train: Sequence[str]) -> None:
    """A folder or glob can take in the held-out files by accident. An entry in both lists is no accident."""
    entries = [entry for entry in data.validation if entry not in data.train and not on_hub(entry)]
    trained = {os.path.realpath(path) for path in train}
    for path in _paths(*find_all("data.validation", entries)):
        if os.path.realpath(path) in trained:
            raise UsageError(
                f"data.train takes in {path}, which data.validation holds out. Narrow data.train."
            )


def _estimate_tokens(texts: FileTexts, encoder: Encoder) -> int | None:
    """Scales the tokens of the first documents by the bytes on disk. It also meets a wrong field early."""
    done = dict.fromkeys(texts.files, 0)

    def documents() -> Iterable[str]:
        for file in texts.files:
            yield from filter(None, read_documents(file, texts.field, partial(done.__setitem__, file)))
            done[file] = file.size or 0

    sample = next(batched(documents(), len, 2 * CHUNK), None)
    if sample is None:
        raise UsageError(f"data.train: {texts.name} holds no text.")
    if any(file.size is None for file in texts.files):
        return None
    tokens = sum(map(len, encoder.encode(sample)))
    return round(tokens * sum(file.size or 0 for file in texts.files) / sum(done.values()))
