"""Expand what a user names (a folder, a file, a glob, a hub data set) into files."""

import glob
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from torchtitan_tst.data.shards import formats
from torchtitan_tst.data.shards.manifest import finished_manifest
from torchtitan_tst.data.text.documents import JSON_SUFFIXES, PLAIN_SUFFIXES, TABLE_SUFFIXES, TextFile
from torchtitan_tst.errors import UsageError

logger = logging.getLogger(__name__)

NAMED = {
    "dclm": "hf:mlfoundations/dclm-baseline-1.0-parquet",
    "fineweb-edu": "hf:HuggingFaceFW/fineweb-edu",
}
_TEXT_SUFFIXES = JSON_SUFFIXES + TABLE_SUFFIXES + PLAIN_SUFFIXES
_NOT_DOCUMENTS = re.compile(
    r"(readme|licen[cs]e|notices?|sources|changelog|citation)\.(md|txt|rst)"
    r"|(dataset_infos?|dataset_dict|state|manifest|metadata)\.json|cache-.*\.arrow",
    re.IGNORECASE,
)
"""What lies beside a data set's records. Among plain text files alone, a README is a document too."""


def on_hub(entry: str) -> bool:
    """Whether an entry names a hub data set. A local path wins over a short name such as `dclm`."""
    return entry.startswith("hf:") or (entry in NAMED and not os.path.exists(entry))


def find_shards(entry: str) -> list[Path]:
    """The token files that an entry names. Empty if it names only text."""
    if on_hub(entry):
        return []
    # Megatron names a pair by its common prefix.
    for pair in (f"{entry}.bin", f"{entry.removesuffix('.idx')}.bin"):
        if not os.path.isdir(entry) and os.path.isfile(os.path.expanduser(pair)):
            entry = pair
            break
    return [path for path in _expand(entry, ()) if path.suffix in formats.SUFFIXES]


def find_text(entry: str, ignore: Collection[Path] = ()) -> list[TextFile]:
    """The text files that an entry names, outside the folders in `ignore`."""
    if on_hub(entry):
        return _hub_files(NAMED.get(entry, entry))
    found = [TextFile(str(path), _size(path)) for path in _expand(entry, ignore)]
    files = [file for file in found if file.suffix in _TEXT_SUFFIXES]
    if not files:
        raise UsageError(
            f"{entry} has no text files ({', '.join(_TEXT_SUFFIXES)}; plain, .gz, .zst or .bz2). "
            f"Only a run can read token files ({', '.join(formats.SUFFIXES)})."
        )
    kept = [file for file in files if not _NOT_DOCUMENTS.fullmatch(os.path.basename(file.path))]
    if any(file.suffix not in PLAIN_SUFFIXES for file in kept):
        files = kept
    if left := sorted({file.path for file in found} - {file.path for file in files}):
        names = ", ".join(os.path.basename(path) for path in left[:5]) + ", ..." * (len(left) > 5)
        logger.warning(f"{entry}: reading {len(files):,} files, and leaving out {len(left):,} ({names})")
    if empty := [file.path for file in files if file.size == 0]:
        logger.warning(f"{entry}: {len(empty):,} of its files are empty, such as {empty[0]}")
    return files


def refuse_repeats(paths: Iterable[str | Path], setting: str) -> None:
    """Raise `UsageError` if two of the paths lead to the same file, even through a link."""
    seen = set()
    for path in paths:
        if (real := os.path.realpath(path)) in seen:
            raise UsageError(f"{setting} names {path} twice. Name it once; data.weights can repeat a source.")
        seen.add(real)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def _expand(entry: str, ignore: Collection[Path]) -> Iterator[Path]:
    pattern = os.path.expanduser(entry)
    matches = (
        [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True), key=_natural)
    )
    if not matches:
        hint = f" For the hub data set, write hf:{entry}." if re.fullmatch(r"[\w-]+/[\w.-]+", entry) else ""
        raise UsageError(f"{entry!r} matches no file or folder (looking from {Path.cwd()}).{hint}")
    # `**` matches a folder as well as the files in it.
    return iter(dict.fromkeys(path for match in matches for path in _walk(Path(match), ignore)))


def _walk(path: Path, ignore: Collection[Path]) -> Iterator[Path]:
    if ignore and any(path.resolve().is_relative_to(folder) for folder in ignore):
        return
    if not path.is_dir():
        yield path
    elif manifest := finished_manifest(path):
        if not manifest.shards:
            raise UsageError(f"{path} holds no tokens: no document went into it.")
        yield from (path / name for name in manifest.shards)
    else:
        for name in sorted(os.listdir(path), key=_natural):
            if not name.startswith("."):
                yield from _walk(path / name, ignore)


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", name))], name


def _hub_files(entry: str) -> list[TextFile]:
    from datasets import load_dataset_builder

    _, name, config, split, *_ = [*entry.split(":"), "", ""]
    repository, _, revision = name.partition("@")
    try:
        splits = (
            load_dataset_builder(repository, config or None, revision=revision or None).config.data_files
            or {}
        )
    except Exception as error:  # The hub client's errors have no common base.
        raise UsageError(f"{name!r} is not here, and the hub did not give that data set: {error}") from error
    split = split or "train"
    if split not in splits:
        raise UsageError(
            f"{name} has no split {split!r}, only {[*map(str, splits)]}. Write hf:{name}:{config}:SPLIT."
        )
    files = [TextFile(str(url), None if "://" in url else _size(Path(url))) for url in splits[split]]
    if odd := [file.path for file in files if file.suffix not in _TEXT_SUFFIXES]:
        raise UsageError(f"{odd[0]} is not JSON Lines, Parquet, Arrow or plain text.")
    return files
