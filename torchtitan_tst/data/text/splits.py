"""Tell from their names which of a folder's files are a data set's test or validation split."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePath

_TRAINING = {"train", "training"}
_HELD_OUT = {
    "test",
    "testing",
    "val",
    "valid",
    "validation",
    "dev",
    "eval",
    "evaluation",
    "heldout",
    "holdout",
}
_WORD = re.compile(r"[^-._ 0-9]+")


def held_out_names(paths: Sequence[PurePath], loose: Collection[PurePath]) -> set[PurePath]:
    """The paths whose last word for a split is one such as `test` or `val`.

    The paths in `loose` are single documents, and may have any title. One of those counts only if it has a twin
    for training: `wiki.test.txt` does beside `wiki.train.txt`, and `Test cricket.txt` does not.
    """
    deciding = {path: words for path in paths if (words := _last_name_of_a_split(path))}
    training = {_without_split(words) for words in deciding.values() if _TRAINING.intersection(words)}
    return {
        path
        for path, words in deciding.items()
        if not _TRAINING.intersection(words) and (path not in loose or _without_split(words) in training)
    }


def _last_name_of_a_split(path: PurePath) -> list[str] | None:
    for name in reversed(path.parts):
        words = _WORD.findall(re.sub(r"(held|hold)[-_]out", r"\1out", name.lower()))
        if any(word in _TRAINING or word in _HELD_OUT for word in words):
            return words
    return None


def _without_split(words: list[str]) -> tuple[str, ...]:
    return tuple("*" if word in _TRAINING or word in _HELD_OUT else word for word in words)
