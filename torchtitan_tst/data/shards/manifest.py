"""The `manifest.json` that `tst tokenize` writes last, once every shard of a folder is whole."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_json

FILE = "manifest.json"
FORMAT = "torchtitan-tst tokens"
VERSION = 1
PROGRESS = ".tokenize"
"""Made before the first shard, so a folder that has it and no manifest is unfinished."""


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

    def write(self, folder: Path) -> None:
        """Save the manifest in `folder`, with its format's name and version."""
        write_json(folder / FILE, {"format": FORMAT, "version": VERSION, **asdict(self)})


def read_manifest(folder: Path) -> Manifest | None:
    """A folder's manifest, or None if it has none of ours."""
    path = folder / FILE
    if not path.is_file():
        return None
    try:
        saved = json.loads(path.read_bytes())
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            return None
        if saved["version"] <= VERSION:
            return Manifest(**{field.name: saved[field.name] for field in fields(Manifest)})
    except (ValueError, KeyError) as error:
        raise UsageError(
            f"{path} is damaged ({error!r}). Copy it again, or delete it and tokenize."
        ) from error
    raise UsageError(f"{path} has version {saved['version']}, from a newer release. Upgrade torchtitan-tst.")


def finished_manifest(folder: Path) -> Manifest | None:
    """Like `read_manifest`, but refuses a folder that is still being written."""
    manifest = read_manifest(folder)
    if manifest is None and (folder / PROGRESS).is_dir():
        raise UsageError(
            f"`tst tokenize` has not finished {folder}. Run the same command again to finish it."
        )
    return manifest
