"""The `manifest.json` that `tst tokenize` writes last, once every shard of a folder is whole."""

import json
from dataclasses import asdict, dataclass, field, fields
from itertools import islice
from pathlib import Path
from typing import Any

from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.retry import cause_of, retrying
from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.files import write_json

FILE = "manifest.json"
FORMAT = "torchtitan-tst tokens"
VERSION = 2
PROGRESS = ".tokenize"
"""Made before the first shard, so a folder that has it and no manifest is unfinished."""
EXTENDING = f"{PROGRESS}/extending"
"""There while `tst tokenize` is adding shards to a folder that has a manifest."""


@dataclass(frozen=True)
class Manifest:
    """What a folder of token shards holds, and which tokenizer and inputs made it."""

    tokenizer: dict[str, Any]
    """Its `name`, `fingerprint`, `vocab_size`, `bos_id`, `eos_id`, and documents' `prefix` and `suffix`."""
    job: str
    """A digest of the settings and the input files."""
    tokens: int
    documents: int
    empty_documents: int
    """Null or empty texts, which were left out."""
    shards: dict[str, int]
    """Each `.bin` file's name and token count, in reading order."""

    # Version 1 has none of the fields below.
    version: int = VERSION
    broken_records: int = 0
    """Left out under `--skip-broken-records`."""
    max_tokens: int | None = None
    """The limit at which tokenizing stopped, or None if the folder holds its whole source."""
    validation_fraction: float = 0.0
    held_out: bool = False
    """Whether this is the validation side of that split."""
    inputs: list[str] = field(default_factory=list)
    """The sampled digests of up to 4,096 input files, by which a run sees that validation overlaps training."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each input from the hub."""
    fingerprints: list[tuple[int, str]] = field(default_factory=list)
    """A number of shards and the fingerprint of those shards, for each size that the folder has had."""

    @property
    def identity(self) -> str | None:
        """Stays the same when the folder is moved or extended. Version 1 has none."""
        return self.fingerprints[0][1] if self.fingerprints else None

    def write(self, folder: Path) -> None:
        """Save the manifest in `folder`, with its format's name."""
        write_json(folder / FILE, {"format": FORMAT, **asdict(self)})


@dataclass(frozen=True)
class TokenFolder:
    """The first `count` shards of a folder that `tst tokenize` has finished."""

    path: Path
    manifest: Manifest
    count: int

    @classmethod
    def pinned(cls, path: Path, manifest: Manifest, pins: Pins) -> "TokenFolder":
        """The folder as it was when the work of `pins` began, or else as it is."""
        count = len(manifest.shards)
        if manifest.identity:
            pinned = pins.shard_counts.setdefault(manifest.identity, count)
            count = pinned if pinned in dict(manifest.fingerprints) else count
        return cls(path, manifest, count)

    @property
    def shards(self) -> dict[str, int]:
        """Each shard's name and token count, in reading order."""
        return dict(islice(self.manifest.shards.items(), self.count))

    @property
    def tokens(self) -> int:
        """In all these shards."""
        return sum(self.shards.values())

    @property
    def fingerprint(self) -> str | None:
        """That of these shards, if the manifest has it."""
        return dict(self.manifest.fingerprints).get(self.count)


def read_manifest(folder: Path) -> Manifest | None:
    """A folder's manifest, or None if it has none of ours."""
    path = folder / FILE
    try:
        saved = json.loads(retrying(path, path.read_bytes))
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            return None
        refuse_newer_format(path, saved["version"], VERSION)
        saved["fingerprints"] = [(count, value) for count, value in saved.get("fingerprints", [])]
        return Manifest(**{key.name: saved[key.name] for key in fields(Manifest) if key.name in saved})
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {cause_of(error)}.") from error
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is damaged ({error!r}). Copy it again, or delete it and tokenize."
        ) from error


def finished_manifest(folder: Path) -> Manifest | None:
    """Like `read_manifest`, but refuses a folder that is still being written."""
    manifest = read_manifest(folder)
    if manifest is None and (folder / PROGRESS).is_dir():
        raise UsageError(
            f"`tst tokenize` has not finished {folder}. Run the same command again to finish it."
        )
    return manifest
