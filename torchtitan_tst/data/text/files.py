"""Decide which files an entry (a folder, a file, a glob, a hub data set) stands for, and say what is left out."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.shards import formats
from torchtitan_tst.data.shards.manifest import TokenFolder
from torchtitan_tst.data.text.hub import hub_files, on_hub
from torchtitan_tst.data.text.splits import held_out_names
from torchtitan_tst.data.text.text_file import PLAIN_SUFFIXES, SUFFIXES, TextFile, format_of, glob_of
from torchtitan_tst.data.text.walk import expand, root_of
from torchtitan_tst.errors import UsageError

_METADATA = re.compile(
    r"(readme|licen[cs]e|notices?|sources|changelog|citation)\.(md|txt|rst)"
    r"|(dataset_infos?|dataset_dict|state|manifest|metadata)\.json|cache-.*\.arrow",
    re.IGNORECASE,
)
"""What lies beside a data set's records. Among plain text files alone, a README is a document too."""
_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|generation_config|special_tokens_map|added_tokens|vocab)\.json|(merges|vocab)\.txt"
)
_NOTES_SHARE = 0.01
"""Plain text beside token files is taken for notes if it is under this share of their bytes."""
_TAKEN_ANYWAY = "taking as training data, though named like held-out data"


@dataclass
class Listing:
    """The files that entries name. One entry names token files or text files, never both."""

    shards: list[Path | TokenFolder] = field(default_factory=list)
    """In reading order. A folder that `tst tokenize` wrote stands for all its shards."""
    texts: list[TextFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the user must be told, such as which files were left out."""

    def add(self, other: "Listing") -> None:
        """Append the files and notes of a further entry."""
        self.shards += other.shards
        self.texts += other.texts
        self.notes += other.notes


def find_data(entry: str, pins: Pins, *, training: bool) -> Listing:
    """What a run reads for an entry. For `training`, splits such as `test` under a folder or glob are left out."""
    if on_hub(entry):
        return Listing(texts=hub_files(entry, pins))
    # Megatron names a pair by its common prefix.
    for pair in (f"{entry}.bin", f"{entry.removesuffix('.idx')}.bin"):
        if not os.path.isdir(entry) and os.path.isfile(os.path.expanduser(pair)):
            entry = pair
            break
    found = expand(entry, pins)
    shards = [item for item in found if isinstance(item, TokenFolder) or item.endswith(formats.SUFFIXES)]
    if not shards:
        return _text_listing(entry, found, pins, training)
    listing = Listing()
    if texts := [file for file in _text_files(found) if not _is_named(file, _METADATA, _TOKENIZER)]:
        if not pins.version_1:
            _refuse_text_beside_shards(entry, texts, shards)
        left = _some(entry, [file.path for file in texts])
        listing.notes.append(f"{entry}: reading its token files, and leaving out {left}.")
    if training and not pins.version_1:
        marked = [_path(item) for item in shards if isinstance(item, TokenFolder) and item.manifest.held_out]
        held_out = _held_out(entry, [*map(_path, shards)], listing, marked=marked)
        shards = [item for item in shards if _path(item) not in held_out]
    listing.shards = [Path(item) if isinstance(item, str) else item for item in shards]
    return listing


def find_text(entry: str, pins: Pins | None = None, ignore: Collection[Path] = ()) -> Listing:
    """The text to train on that an entry names, outside the folders in `ignore`."""
    pins = pins or Pins()
    if on_hub(entry):
        return Listing(texts=hub_files(entry, pins))
    return _text_listing(entry, expand(entry, pins, ignore), pins, True)


def split_warnings(entries: Sequence[str]) -> list[str]:
    """A warning if some of the entries, as when a shell has expanded `corpus/*`, are named like held-out data."""
    names = {Path(entry).name for entry in entries if not on_hub(entry)}
    held_out = held_out_names(names, {name for name in names if name.endswith(PLAIN_SUFFIXES)}).certain
    if not held_out or len(held_out) == len(entries):
        return []
    return [f"{_TAKEN_ANYWAY.capitalize()}: {_some('', held_out)}."]


def _text_listing(entry: str, found: Sequence[str | TokenFolder], pins: Pins, training: bool) -> Listing:
    files = _text_files(found)
    if not files:
        raise UsageError(
            f"{entry} has no text files ({', '.join(SUFFIXES)}; plain, .gz, .zst or .bz2). "
            f"Only a run can read token files ({', '.join(formats.SUFFIXES)})."
        )
    if not pins.version_1:
        files = [file for file in files if not _is_named(file, _TOKENIZER)] or files
    kept = [file for file in files if not _is_named(file, _METADATA)]
    listing = Listing(texts=kept if any(file.suffix not in PLAIN_SUFFIXES for file in kept) else files)
    paths = [file.path for file in listing.texts]
    if left := set(map(_path, found)).difference(paths):
        listing.notes.append(f"{entry}: leaving out what holds no documents: {_some(entry, left)}.")
    if training and not pins.version_1:
        documents = [file.path for file in listing.texts if file.suffix in PLAIN_SUFFIXES]
        held_out = _held_out(entry, paths, listing, loose=documents)
        listing.texts = [file for file in listing.texts if file.path not in held_out]
    if empty := [file.path for file in listing.texts if file.size == 0]:
        listing.notes.append(f"{entry}: {len(empty):,} of its files are empty, such as {empty[0]}.")
    return listing


def _held_out(
    entry: str, paths: Sequence[str], listing: Listing, loose: Iterable[str] = (), marked: Iterable[str] = ()
) -> set[str]:
    """The paths to leave out of training, which `listing` is told of. An entry that has no others means them."""
    if len(paths) == 1:
        return set()
    root = f"{root_of(entry)}/"
    below = {path.removeprefix(root): path for path in paths}
    names = held_out_names(below, {path.removeprefix(root) for path in loose})
    held_out = {below[name] for name in names.certain}.union(marked)
    if len(held_out) == len(paths):
        return set()
    if held_out:
        listing.notes.append(
            f"{entry}: leaving out {len(held_out):,} of its {len(paths):,} parts as test or validation data: "
            f"{_some(entry, held_out)}. To train on one of those too, name it as an entry of its own."
        )
    if doubtful := {below[name] for name in names.doubtful} - held_out:
        listing.notes.append(f"{entry}: {_TAKEN_ANYWAY}: {_some(entry, doubtful)}.")
    return held_out


def _refuse_text_beside_shards(
    entry: str, texts: Sequence[TextFile], shards: Sequence[str | TokenFolder]
) -> None:
    has_records = any(file.suffix not in (*PLAIN_SUFFIXES, ".json") for file in texts)
    token_bytes = sum(2 * item.tokens if isinstance(item, TokenFolder) else _size(item) for item in shards)
    if has_records or sum(file.size for file in texts) > _NOTES_SHARE * token_bytes:
        text, first = max(texts, key=lambda file: file.size), shards[0]
        tokens = glob_of([*map(_path, shards)], Path(first).suffix) if isinstance(first, str) else first.path
        raise UsageError(
            f"{entry} has both text ({text.path}) and token files ({_path(first)}). Say which to read, with an "
            f'entry such as "{glob_of([file.path for file in texts], text.ending)}" or "{tokens}".'
        )


def _is_named(file: TextFile, *patterns: re.Pattern[str]) -> bool:
    name = file.path.rpartition("/")[2]
    return any(pattern.fullmatch(name) for pattern in patterns)


def _text_files(found: Iterable[str | TokenFolder]) -> list[TextFile]:
    return [
        TextFile(path, _size(path)) for path in found if isinstance(path, str) and format_of(path) in SUFFIXES
    ]


def _path(item: str | TokenFolder) -> str:
    return item if isinstance(item, str) else str(item.path)


def _some(entry: str, paths: Collection[str]) -> str:
    """The first few paths, as they lie under the entry."""
    root = f"{root_of(entry)}/"
    names = ", ".join(path.removeprefix(root) for path in sorted(paths)[:5])
    return names + (f" and {len(paths) - 5:,} more" if len(paths) > 5 else "")


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
