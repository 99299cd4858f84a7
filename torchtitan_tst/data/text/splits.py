"""Tell from their names which of a folder's files are a data set's test or validation split."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile

_TRAINING = ("train", "training")
_HELD_OUT = (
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
)
_SPLITS = {*_TRAINING, *_HELD_OUT}
_SAYS_NOTHING = {"of", "data", "set", "split", "part", "shard"}
_ENDING = re.compile(r"(\.(jsonl?|ndjson|parquet|arrow|te?xt|md|rst|bin|npy|ds|gz|zstd?|bz2))+$")
_MAY_BE_HELD_OUT = re.compile("test|val|dev|held|hold", re.IGNORECASE)
_HASH = re.compile(r"-[0-9a-f]{8,}$")  # which `push_to_hub` has put at the end of its names
_WORD = re.compile(r"[^-._ 0-9]+")

Words = tuple[str, ...]


@dataclass(frozen=True)
class HeldOutNames:
    """Paths that have a word such as `test` in them, and no later `train`."""

    certain: set[str]
    doubtful: set[str]
    """The word may be part of a title, as in `game-dev/0.jsonl`."""


def held_out_names(paths: Collection[str], loose: Collection[str]) -> HeldOutNames:
    """A name is certain if it says nothing but the split, as `test-00001-of-00002.parquet` does, or if it has a twin.

    `c4-validation.json` has one in `c4-train.json`, and `corpus-val` in `corpus`. The paths in `loose` are single
    documents, which may have any title. They need a twin that says `train`, and are otherwise not even doubtful.
    """
    found = HeldOutNames(set(), set())
    named = {
        path: names for path in paths if _MAY_BE_HELD_OUT.search(path) and (names := _held_out_names(path))
    }
    every = (
        {_words(name) for name in {name for path in paths for name in path.split("/")}} if named else set()
    )

    def is_certain(words: Words, is_loose: bool) -> bool:
        rest = tuple(word for word in words if word not in _SPLITS)
        twins = [tuple(train if word in _SPLITS else word for word in words) for train in _TRAINING]
        return not every.isdisjoint(twins) or (not is_loose and (not rest or rest in every))

    for path, names in named.items():
        if any(is_certain(words, path in loose) for words in names):
            found.certain.add(path)
        elif path not in loose:
            found.doubtful.add(path)
    return found


def _held_out_names(path: str) -> list[Words]:
    """The words of each name in a path that has a word such as `test`, and comes after any that says `train`."""
    last_first = map(_words, reversed(path.split("/")))
    after_training = takewhile(lambda words: set(words).isdisjoint(_TRAINING), last_first)
    return [words for words in after_training if not _SPLITS.isdisjoint(words)]


def _words(name: str) -> Words:
    stem = _HASH.sub("", _ENDING.sub("", name.lower()))
    words = _WORD.findall(re.sub(r"(held|hold)[-_]out", r"\1out", stem))
    return tuple(word for word in words if word not in _SAYS_NOTHING)
