"""Fetch a model's or a tokenizer's files from the Hugging Face hub, once for all ranks that share a cache."""

from collections.abc import Sequence
from pathlib import Path

from torchtitan_tst.errors import UsageError

fetched: dict[tuple[str, tuple[str, ...]], tuple[Path, list[Path]]] = {}
"""The folder and files of each download so far. The first rank passes this on, since the hub allows few calls."""


def download(name: str, patterns: Sequence[str], what: str) -> Path:
    """The cached folder with those files of a repository that match. An error calls the repository `what`."""
    folder, files = fetched.get(key := (name, tuple(patterns)), (None, []))
    if folder and files and all(file.is_file() for file in files):
        return folder
    from huggingface_hub import snapshot_download

    commit = folder.name if folder else None  # a machine with a cache of its own must get the same one
    try:
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=list(patterns)))
    except Exception as error:  # The hub client's errors have no common base.
        raise UsageError(f"{what} is not a folder, and the hub did not give it: {error}") from error
    fetched[key] = folder, [file for file in folder.rglob("*") if file.is_file()]
    return folder
