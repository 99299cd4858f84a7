"""Expand what a user names (a folder, a file, a glob, a hub data set) into files, and say what is left out."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any

from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.shards import formats
from torchtitan_tst.data.shards.manifest import TokenFolder, finished_manifest
from torchtitan_tst.data.text.hub import hub_files, on_hub
from torchtitan_tst.data.text.splits import held_out_names
from torchtitan_tst.data.text.text_file import PLAIN_SUFFIXES, SUFFIXES, TextFile
from torchtitan_tst.errors import UsageError

_METADATA = re.compile(
    r"(readme|licen[cs]e|notices?|sources|changelog|citation)\.(md|txt|rst)"
    r"|(dataset_infos?|dataset_dict|state|manifest|metadata)\.json|cache-.*\.arrow",
    re.IGNORECASE,
)
"""What lies beside a data set's records. Among plain text files alone, a README is a document too."""
_TOKENIZER = re.compile(r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json|merges\.txt")
_BESIDE_SHARDS = (".idx", ".index", ".metadata")
_NOTES_SHARE = 0.01
"""Plain text beside token files is taken for notes if it is under this share of their bytes."""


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
    found = _expand(entry, pins, ())
    shards = [item for item in found if isinstance(item, TokenFolder) or item.suffix in formats.SUFFIXES]
    if not shards:
        return _text_listing(entry, found, pins, training)
    listing = Listing(shards)
    others = [
        item
        for item in found
        if isinstance(item, Path) and item.suffix not in formats.SUFFIXES + _BESIDE_SHARDS
    ]
    if texts := [file for file in _text_files(others) if not _is_beside_records(file)]:
        if not pins.version_1:
            _refuse_text_beside_shards(entry, texts, shards)
        listing.notes.append(
            f"{entry}: reading its token files, and leaving out {_some(f.path for f in texts)}."
        )
    if training and not pins.version_1:
        held_out = _held_out(entry, [_path(item) for item in shards], listing, marked=_marked(shards))
        listing.shards = [item for item in shards if _path(item) not in held_out]
    return listing


def find_text(entry: str, pins: Pins | None = None, ignore: Collection[Path] = ()) -> Listing:
    """The text to train on that an entry names, outside the folders in `ignore`."""
    pins = pins or Pins()
    if on_hub(entry):
        return Listing(texts=hub_files(entry, pins))
    return _text_listing(entry, _expand(entry, pins, ignore), pins, True)


def refuse_repeats(real_paths: Iterable[str], setting: str) -> None:
    """Raise `UsageError` if a path comes twice. Links must have been followed."""
    seen = set()
    for path in real_paths:
        if path in seen:
            raise UsageError(f"{setting} names {path} twice. Name it once; data.weights can repeat a source.")
        seen.add(path)


def refuse_twins(files: Iterable[TextFile]) -> None:
    """Refuse a file beside its compressed or converted copy. Which of them is whole, only the user knows."""
    seen: dict[str, TextFile] = {}
    for file in files:
        name = file.uncompressed_path
        twin = seen.setdefault(name if file.suffix in PLAIN_SUFFIXES else os.path.splitext(name)[0], file)
        if twin.path != file.path:
            kind = file.path.removeprefix(os.path.splitext(name)[0])
            raise UsageError(
                f"{twin.path} and {file.path} look like the same documents, which would be read twice. Move one of "
                f'them away, or name one kind with a glob such as "{os.path.dirname(name) or "."}/*{kind}". If '
                "they differ, rename one."
            )


def split_warnings(entries: Sequence[str]) -> list[str]:
    """A warning if some of the entries, as when a shell has expanded `corpus/*`, are named like held-out data."""
    names = {PurePath(PurePath(entry).name) for entry in entries if not on_hub(entry)}
    held_out = held_out_names([*names], {name for name in names if name.suffix in PLAIN_SUFFIXES})
    if not held_out or len(held_out) == len(entries):
        return []
    return [
        f"Taking {_some(sorted(map(str, held_out)))} as training data, though it is named like held-out data."
    ]


def record_digests(digests: Mapping[TextFile, str]) -> dict[str, str]:
    """By path, for the files that hold many documents. Copies of single documents are usual in a corpus."""
    return {
        file.path: value for file, value in digests.items() if file.size and file.suffix not in PLAIN_SUFFIXES
    }


def copy_warnings(digests: Mapping[Any, str]) -> list[str]:
    """A warning if two of the files, which are given by path, have the same digest."""
    first = {value: path for path, value in reversed([*digests.items()])}
    copies = [(path, first[value]) for path, value in digests.items() if first[value] != path]
    more = f" So do {len(copies) - 1:,} more files." if len(copies) > 1 else ""
    return [f"{path} seems to be a copy of {twin}, and repeats its data.{more}" for path, twin in copies[:1]]


def real_path(file: TextFile) -> str:
    """The path with links followed, or the address on the hub."""
    return file.path if file.hub_id else os.path.realpath(file.path)


def _text_listing(entry: str, found: Sequence[Path | TokenFolder], pins: Pins, training: bool) -> Listing:
    files = _text_files(item for item in found if isinstance(item, Path))
    if not files:
        raise UsageError(
            f"{entry} has no text files ({', '.join(SUFFIXES)}; plain, .gz, .zst or .bz2). "
            f"Only a run can read token files ({', '.join(formats.SUFFIXES)})."
        )
    if not pins.version_1:
        files = [file for file in files if not _TOKENIZER.fullmatch(os.path.basename(file.path))] or files
    kept = [file for file in files if not _METADATA.fullmatch(os.path.basename(file.path))]
    listing = Listing(texts=kept if any(file.suffix not in PLAIN_SUFFIXES for file in kept) else files)
    if left := sorted({str(_path(item)) for item in found} - {file.path for file in listing.texts}):
        listing.notes.append(f"{entry}: leaving out what holds no documents: {_some(left)}.")
    if training and not pins.version_1:
        documents = {Path(file.path) for file in listing.texts if file.suffix in PLAIN_SUFFIXES}
        held_out = _held_out(entry, [Path(file.path) for file in listing.texts], listing, loose=documents)
        listing.texts = [file for file in listing.texts if Path(file.path) not in held_out]
    if empty := [file.path for file in listing.texts if file.size == 0]:
        listing.notes.append(f"{entry}: {len(empty):,} of its files are empty, such as {empty[0]}.")
    return listing


def _held_out(
    entry: str,
    paths: Sequence[Path],
    listing: Listing,
    loose: Collection[Path] = (),
    marked: Collection[Path] = (),
) -> set[Path]:
    """The paths to leave out of training, which `listing` is told of. An entry that has no others means them."""
    named = Path(os.path.expanduser(entry))
    depth = len(
        named.parts if named.exists() else [*takewhile(lambda name: not glob.has_magic(name), named.parts)]
    )
    below = {PurePath(*path.parts[depth:]): path for path in paths}
    by_name = held_out_names([*below], {name for name, path in below.items() if path in loose})
    held_out = {below[name] for name in by_name} | set(marked)
    if not held_out or len(held_out) == len(paths):
        return set()
    listing.notes.append(
        f"{entry}: leaving out its test or validation data: {_some(sorted(map(str, held_out)))}. To train on "
        "that too, name it as an entry of its own."
    )
    return held_out


def _marked(shards: Iterable[Path | TokenFolder]) -> list[Path]:
    return [item.path for item in shards if isinstance(item, TokenFolder) and item.manifest.held_out]


def _refuse_text_beside_shards(
    entry: str, texts: Sequence[TextFile], shards: Sequence[Path | TokenFolder]
) -> None:
    has_records = any(file.suffix not in (*PLAIN_SUFFIXES, ".json") for file in texts)
    token_bytes = sum(2 * item.tokens if isinstance(item, TokenFolder) else _size(item) for item in shards)
    if has_records or sum(file.size for file in texts) > _NOTES_SHARE * token_bytes:
        text = max(texts, key=lambda file: file.size)
        kind = text.path.removeprefix(os.path.splitext(text.uncompressed_path)[0])
        tokens = (
            shards[0].path
            if isinstance(shards[0], TokenFolder)
            else f"{shards[0].parent}/*{shards[0].suffix}"
        )
        raise UsageError(
            f"{entry} has both text ({text.path}) and token files ({_path(shards[0])}). Say which to read, with an "
            f'entry such as "{os.path.dirname(text.path) or "."}/*{kind}" or "{tokens}".'
        )


def _is_beside_records(file: TextFile) -> bool:
    name = os.path.basename(file.path)
    return bool(_METADATA.fullmatch(name) or _TOKENIZER.fullmatch(name))


def _text_files(paths: Iterable[Path]) -> list[TextFile]:
    return [TextFile(str(path), _size(path)) for path in paths if TextFile(str(path), 0).suffix in SUFFIXES]


def _path(item: Path | TokenFolder) -> Path:
    return item.path if isinstance(item, TokenFolder) else item


def _some(paths: Iterable[str]) -> str:
    names = [os.path.basename(path) for path in paths]
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def _expand(entry: str, pins: Pins, ignore: Collection[Path]) -> list[Path | TokenFolder]:
    pattern = os.path.expanduser(entry)
    matches = (
        [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True), key=_natural)
    )
    if not matches:
        hint = f" For the hub data set, write hf:{entry}." if re.fullmatch(r"[\w-]+/[\w.-]+", entry) else ""
        raise UsageError(f"{entry!r} matches no file or folder (looking from {Path.cwd()}).{hint}")
    found: list[Path | TokenFolder] = []
    walked: set[Path] = set()  # `**` matches a folder as well as what is in it
    for match in map(Path, matches):
        if match not in walked and not any(match.resolve().is_relative_to(folder) for folder in ignore):
            if not any(parent in walked for parent in match.parents):
                found += _walk(match, pins, ignore) if match.is_dir() else [match]
            walked.add(match)
    return found


def _walk(folder: Path, pins: Pins, ignore: Collection[Path]) -> Iterator[Path | TokenFolder]:
    if ignore and folder.resolve() in ignore:
        return
    if manifest := finished_manifest(folder):
        yield TokenFolder.pinned(folder, manifest, pins)
        return
    try:
        with os.scandir(folder) as scan:
            items = sorted(
                (item for item in scan if item.name[0] != "."), key=lambda item: _natural(item.name)
            )
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from error
    for item in items:
        if item.is_dir():
            yield from _walk(folder / item.name, pins, ignore)
        else:
            yield folder / item.name


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", name))], name
