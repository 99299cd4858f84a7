"""Notice files that would be read twice."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from torchtitan_tst.data.text.text_file import PLAIN_SUFFIXES, TextFile, glob_of
from torchtitan_tst.errors import UsageError


def real_paths(files: Iterable[TextFile]) -> Iterator[str]:
    """Each path with links followed, or the address on the hub."""
    real_folder = cache(os.path.realpath)
    for file in files:
        if file.hub_id:
            yield file.path
        elif os.path.islink(file.path):
            yield os.path.realpath(file.path)
        else:
            folder, name = os.path.split(file.path)
            yield os.path.join(real_folder(folder), name)


def refuse_repeats(real: Iterable[str], setting: str) -> None:
    """Raise `UsageError` if a path comes twice. Links must have been followed."""
    seen = set()
    for path in real:
        if path in seen:
            raise UsageError(f"{setting} names {path} twice. Name it once; data.weights can repeat a source.")
        seen.add(path)


def refuse_twins(files: Sequence[TextFile]) -> None:
    """Refuse a local file beside its compressed or converted copy. Which of them is whole, only the user knows."""
    seen: dict[str, TextFile] = {}
    local = [file for file in files if not file.hub_id]
    for file in local:
        stem = file.path.removesuffix(file.ending)
        twin = seen.setdefault(stem + file.suffix if file.suffix in PLAIN_SUFFIXES else stem, file)
        if twin.path != file.path:
            pattern = glob_of([each.path for each in local], file.ending)
            raise UsageError(
                f"{twin.path} and {file.path} look like the same documents, which would be read twice. Move one of "
                f'them away. If every file has such a twin, name one kind, as in "{pattern}". If they differ, '
                "rename one."
            )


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
