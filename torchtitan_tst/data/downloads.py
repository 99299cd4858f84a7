"""Fetch a model's or a tokenizer's files from the Hugging Face hub, once for all ranks that share a cache."""

import re
from collections.abc import Sequence
from pathlib import Path

from torchtitan_tst.errors import UsageError

fetched: dict[tuple[str, tuple[str, ...]], tuple[Path, list[Path]]] = {}
"""The folder and files of each download so far. The first rank passes this on, since the hub allows few calls."""


def refuse_missing_folder(name: str, what: str) -> None:
    """Call it for a name that is not a local folder. One that cannot be a hub's name either was meant as a path."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UsageError(_no_folder(name, what))


def missing_everywhere(name: str, what: str, error: BaseException) -> UsageError:
    """The error for a name that is not a local folder, and that the hub did not give."""
    owner, slash, _ = name.partition("/")
    if slash and Path(owner).is_dir():
        return UsageError(_no_folder(name, what))
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return UsageError(
        f"{_no_folder(name, what)} If it is a name on the hub, the hub did not give it: {reason}"
    )


def _no_folder(name: str, what: str) -> str:
    path = Path(name).expanduser()
    hint = "" if path.is_absolute() else " Paths count from the folder in which you give the command."
    return f"{what} was not found: there is no folder {path.absolute()}.{hint}"


def download(name: str, patterns: Sequence[str], what: str) -> Path:
    """The cached folder with those files of a repository that match. An error calls the repository `what`."""
    folder, files = fetched.get(key := (name, tuple(patterns)), (None, []))
    if folder and files and all(file.is_file() for file in files):
        return folder
    refuse_missing_folder(name, what)
    from huggingface_hub import snapshot_download

    commit = folder.name if folder else None  # a machine with a cache of its own must get the same one
    try:
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=list(patterns)))
    except Exception as error:  # The hub client's errors have no common base.
        raise missing_everywhere(name, what, error) from error
    fetched[key] = folder, [file for file in folder.rglob("*") if file.is_file()]
    return folder
