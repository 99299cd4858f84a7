"""Notice that a run would be validated on data that it trains on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_tst.data.shards.manifest import TokenFolder
from torchtitan_tst.errors import UsageError

OVERLAP = "VALIDATION OVERLAPS TRAINING"
EFFECT = "The validation loss will look better than the model is."


@dataclass
class Contents:
    """All that identifies the files of `data.train`, or of `data.validation`."""

    paths: list[str] = field(default_factory=list)
    """With links followed."""
    meant: set[str] = field(default_factory=set)
    """Those that come from an entry which stands in both lists."""
    texts: dict[str, str] = field(default_factory=dict)
    """Text files by their sampled digests."""
    shards: dict[str, Path] = field(default_factory=dict)
    """The shards that were read at start-up, by a digest of each."""
    folders: list[TokenFolder] = field(default_factory=list)


def overlap_warnings(train: Contents, validation: Contents) -> list[str]:
    """At most one. This compares files, and does not look for documents that two different files share.

    A local file on both sides is refused unless it is meant, since a folder or glob can take it in by accident.
    """
    trained = set(train.paths)
    shared = [path for path in validation.paths if path in trained]
    if local := next((path for path in shared if "://" not in path and path not in validation.meant), None):
        raise UsageError(f"data.train takes in {local}, which data.validation holds out. Narrow data.train.")
    cause = f"both read {shared[0]}" if shared else next(_same_content(train, validation), None)
    return [f"{OVERLAP}: {cause}. {EFFECT}"] if cause else []


def _same_content(train: Contents, validation: Contents) -> Iterator[str]:
    for value, path in validation.shards.items():
        if value in train.shards:
            yield f"{path} is a copy of {train.shards[value]}"
    for name, inputs, fraction, held_out in _texts_behind(validation):
        for other, other_inputs, other_fraction, other_held_out in _texts_behind(train):
            # A document is held out if its hash is below the fraction.
            is_split = held_out and not other_held_out and fraction <= other_fraction
            if not is_split and not inputs.isdisjoint(other_inputs):
                yield f"{name} and {other} come from the same text file"


def _texts_behind(contents: Contents) -> Iterator[tuple[object, set[str], float, bool]]:
    """A name, the digests of text files, the fraction of them that was held out, and whether this is that part."""
    if contents.texts:
        first, more = next(iter(contents.texts.values())), len(contents.texts) > 1
        yield f"the files with {first}" if more else first, set(contents.texts), 0.0, False
    for folder in contents.folders:
        manifest = folder.manifest
        yield folder.path, set(manifest.inputs), manifest.validation_fraction, manifest.held_out
