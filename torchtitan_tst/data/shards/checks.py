"""Check token files before a run reads them, with as few file calls as their manifests allow."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.shards import provenance
from torchtitan_tst.data.shards.formats import SUFFIXES, Shard, open_shard
from torchtitan_tst.data.shards.manifest import EXTENDING, Manifest, TokenFolder, finished_manifest
from torchtitan_tst.data.shards.megatron import token_type
from torchtitan_tst.data.shards.shard_set import fingerprint_of, samples
from torchtitan_tst.data.spread import digest, map_files, spread
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.errors import UsageError

SHARDS_READ = 64
"""Of shards whose manifests hold their fingerprint, so many are read at start-up. The rest are checked when used."""
_FOLDERS_DECODED = 32


@dataclass(frozen=True)
class CheckedShards:
    """Token files that a run may read, with what identifies their content."""

    shards: list[Shard]
    fingerprint: str
    """Of all the shards."""
    sampled: str
    """Of a spread of the shards. If a manifest gave `fingerprint`, only this shows that they have changed."""
    digests: dict[Path, str]
    """Of each shard that was read, to find copies."""
    notes: list[str]


def check_shards(
    items: Sequence[Path | TokenFolder], data: Data, encoder: Encoder, vocab_size: int, begun: Pins | None
) -> CheckedShards:
    """Refuses shards that are missing, truncated, unlisted, of another width or from another tokenizer.

    A run that has `begun`, with those pins, is only told of unlisted shards, since it cannot take them in.
    """
    folders = [item for item in items if isinstance(item, TokenFolder)]
    notes = [note for folder in folders for note in _check_folder(folder, encoder, bool(begun))]
    files = [item for item in items if isinstance(item, Path)]
    opened = dict(zip(files, map_files(partial(open_shard, dtype=data.dtype), files), strict=True))
    foreign = _without_manifest([*opened.values()], encoder)
    shards = [
        shard
        for item in items
        for shard in (_listed_shards(item) if isinstance(item, TokenFolder) else [opened[item]])
        if shard.tokens
    ]
    if not shards:
        raise UsageError(f"{files[0]} holds no tokens.")

    stored = [folder.fingerprint for folder in folders if folder.fingerprint]
    all_stored = len(stored) == len(items) and not (begun and begun.version_1)
    read, limit = spread(shards, SHARDS_READ) if all_stored else shards, id_limit(data, encoder, vocab_size)
    digests: list[tuple[str, Path]] = []

    def checked_samples() -> Iterator[np.ndarray]:
        for shard, windows in zip(read, samples(read, limit), strict=True):
            if shard.path.parent in foreign and data.dtype and shard.dtype == data.dtype and not shard.offset:
                provenance.check_width(shard, windows)
            digests.append((fingerprint_of([shard], iter([windows])), shard.path))
            yield windows

    fingerprint = fingerprint_of(read, checked_samples())
    if data.check_tokenizer:
        for group in spread([*foreign.values()], _FOLDERS_DECODED):  # A folder is taken to have one origin.
            provenance.check_tokenizer(group, encoder, limit)
    if all_stored:
        fingerprint = stored[0] if len(stored) == 1 else digest(stored)
    sampled = digest([value for value, _ in spread(digests, SHARDS_READ)])
    return CheckedShards(shards, fingerprint, sampled, {path: value for value, path in digests}, notes)


def id_limit(data: Data, encoder: Encoder, vocab_size: int) -> int:
    """A model's vocabulary is often padded, and an id in the padding is another tokenizer's."""
    return min(vocab_size, encoder.vocab_size) if data.check_tokenizer else vocab_size


def _listed_shards(folder: TokenFolder) -> list[Shard]:
    dtype = token_type(folder.manifest.tokenizer["vocab_size"])
    return [Shard(folder.path / name, dtype, tokens) for name, tokens in folder.shards.items()]


def _check_folder(folder: TokenFolder, encoder: Encoder, has_begun: bool) -> Iterator[str]:
    """Compare a folder with its manifest, in one listing. Yields what the user must be told."""
    path, listed = folder.path, folder.manifest.shards
    _check_made_by(path, folder.manifest, encoder)
    if not listed:
        raise UsageError(f"{path} holds no tokens: no document went into it.")
    names = {name for name in os.listdir(path) if not name.startswith(".")}
    if missing := [name for name in folder.shards if name not in names]:
        raise UsageError(
            f"{path} has lost {len(missing):,} of its shards, such as {missing[0]}. Copy it again, or repeat the "
            "`tst tokenize` command that made it."
        )
    if folder.count < len(listed):
        yield (
            f"{path} has been extended since this run began. The run keeps to the {folder.tokens:,} tokens that "
            "it had then."
        )
    is_extending = (path / EXTENDING).exists()
    if is_extending:
        yield f"`tst tokenize` has not finished extending {path}. The run reads its first {folder.tokens:,} tokens."
    unlisted = (
        name for name in sorted(names - listed.keys()) if not (is_extending and name.startswith("part-"))
    )
    if added := next((shard for name in unlisted for shard in _token_files(path / name)), None):
        problem = f"{added} was added to {path}, whose manifest does not list it."
        if not has_begun:
            raise UsageError(f"{problem} Move such shards to a folder of their own, and name that too.")
        yield f"{problem} This run goes on without it."


def _token_files(path: Path) -> Iterator[Path]:
    """The file itself, or those under a folder. The held-out side of a split may lie inside the training side."""
    if path.suffix in SUFFIXES:
        yield path
    elif path.suffix != ".idx" and path.is_dir():
        manifest = finished_manifest(path)
        if not (manifest and (manifest.held_out or manifest.version == 1)):
            for name in sorted(os.listdir(path)):
                yield from () if name.startswith(".") else _token_files(path / name)


def _without_manifest(shards: Sequence[Shard], encoder: Encoder) -> dict[Path, list[Shard]]:
    """Check shards that were named one by one against any manifest beside them. Returns the others, by folder."""
    manifest_of = cache(finished_manifest)
    foreign: dict[Path, list[Shard]] = {}
    for shard in shards:
        if manifest := manifest_of(shard.path.parent):
            _check_made_by(shard.path.parent, manifest, encoder)
            if manifest.shards.get(shard.path.name) != shard.tokens:
                raise UsageError(
                    f"{shard.path} is not a shard that its folder's manifest lists. Tokenize it again, or if it "
                    "was added, move it to a folder of its own."
                )
        elif shard.tokens:
            foreign.setdefault(shard.path.parent, []).append(shard)
    return foreign


def _check_made_by(folder: Path, manifest: Manifest, encoder: Encoder) -> None:
    if manifest.tokenizer["fingerprint"] != encoder.fingerprint:
        raise UsageError(
            f"{folder} was made with another tokenizer, {manifest.tokenizer['name']}. Set "
            f'model.hf_assets_path = "{folder / "tokenizer"}", or tokenize the text again.'
        )
