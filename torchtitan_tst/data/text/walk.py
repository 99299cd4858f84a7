"""Expand a folder, a file or a glob into all that lies under it, in reading order."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from itertools import takewhile
from pathlib import Path

from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.shards.manifest import TokenFolder, finished_manifest
from torchtitan_tst.errors import UsageError

_NUMBER = re.compile(r"(\d+)")


def expand(entry: str, pins: Pins, ignore: Collection[Path] = ()) -> list[str | TokenFolder]:
    """Each file's path, but for hidden ones and those under `ignore`. A tokenized folder comes as one item."""
    pattern = os.path.expanduser(entry)
    matches = (
        [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True), key=_natural)
    )
    if not matches:
        hint = f" For the hub data set, write hf:{entry}." if re.fullmatch(r"[\w-]+/[\w.-]+", entry) else ""
        raise UsageError(f"{entry!r} matches no file or folder (looking from {Path.cwd()}).{hint}")
    found: list[str | TokenFolder] = []
    walked: set[Path] = set()  # `**` matches a folder as well as what is in it
    for match in dict.fromkeys(map(Path, matches)):
        is_ignored = ignore and any(map(match.resolve().is_relative_to, ignore))
        if is_ignored or (walked and not walked.isdisjoint(match.parents)):
            continue
        if match.is_dir():
            walked.add(match)
            found += _walk(match, pins, ignore)
        else:
            found.append(str(match))
    return found


def root_of(entry: str) -> str:
    """The folder or file that an entry names, or the folder in which its glob begins."""
    named = Path(os.path.expanduser(entry))
    return str(
        named if named.exists() else Path(*takewhile(lambda name: not glob.has_magic(name), named.parts))
    )


def _walk(folder: Path, pins: Pins, ignore: Collection[Path]) -> Iterator[str | TokenFolder]:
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
            yield item.path.removeprefix("./")


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(_NUMBER.split(name))], name
