"""List the files of a data set on the Hugging Face hub, at one commit."""

import json
import os
from dataclasses import astuple
from functools import partial

from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.retry import cause_of, retrying
from torchtitan_tst.data.spread import digest
from torchtitan_tst.data.text.text_file import SUFFIXES, TextFile, split_hub_path
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import taking_turns, write_json

NAMED = {
    "dclm": "hf:mlfoundations/dclm-baseline-1.0-parquet",
    "fineweb-edu": "hf:HuggingFaceFW/fineweb-edu",
}


def on_hub(entry: str) -> bool:
    """Whether an entry names a hub data set. A local path wins over a short name such as `dclm`."""
    return entry.startswith("hf:") or (entry in NAMED and not os.path.exists(entry))


def hub_files(entry: str, pins: Pins) -> list[TextFile]:
    """The files of `hf:OWNER/NAME[@REVISION][:CONFIG[:SPLIT]]`, at the commit that `pins` has or now gets."""
    _, name, config, split, *_ = [*NAMED.get(entry, entry).split(":"), "", ""]
    repository, _, revision = name.partition("@")
    at = (
        f" at {pins.revisions[entry]}, the commit that this work began with"
        if entry in pins.revisions
        else ""
    )
    try:
        if os.path.isdir(repository):  # a clone, which `datasets` reads as it would the hub
            files = [
                TextFile(path, os.path.getsize(path)) for path in _paths(repository, None, config, split)
            ]
        else:
            if entry not in pins.revisions:
                pins.revisions[entry] = retrying(name, partial(_commit_of, repository, revision))
            files = _cached_listing(repository, pins.revisions[entry], config, split)
    except UsageError:
        raise
    except Exception as error:  # The hub client's errors have no common base.
        raise UsageError(
            f"There is no file or folder {name!r} here, and the hub did not give that data set{at}: {cause_of(error)}."
        ) from error
    if odd := [file.path for file in files if file.suffix not in SUFFIXES]:
        raise UsageError(f"{odd[0]} is not JSON Lines, Parquet, Arrow or plain text.")
    return files


def _commit_of(repository: str, revision: str) -> str:
    from huggingface_hub import HfApi

    try:
        return str(HfApi().dataset_info(repository, revision=revision or None, expand=["sha"]).sha)
    except ConnectionError as error:  # offline mode, for which `retrying` must not wait
        raise OSError(cause_of(error)) from error


def _cached_listing(repository: str, commit: str, config: str, split: str) -> list[TextFile]:
    """A large data set takes dozens of calls to list. An array's other tasks, and restarts, then need none."""
    from huggingface_hub import cached_assets_path

    folder = cached_assets_path("torchtitan-tst", subfolder="listings-v1")
    path = folder / f"{digest([repository, commit, config, split])}.json"
    if not path.exists():  # reading it needs no lock, and so no right to write
        with taking_turns(path.with_suffix(".lock")):
            if not path.exists():
                files = retrying(repository, partial(_listing, repository, commit, config, split))
                write_json(path, [astuple(file) for file in files])
    return [TextFile(*file) for file in json.loads(path.read_bytes())]


def _listing(repository: str, commit: str, config: str, split: str) -> list[TextFile]:
    from huggingface_hub import HfApi, RepoFile

    paths = _paths(repository, commit, config, split)
    names = [split_hub_path(path)[2] for path in paths]
    folder = os.path.commonpath([os.path.dirname(name) for name in names])
    tree = HfApi().list_repo_tree(repository, folder, recursive=True, revision=commit, repo_type="dataset")
    known = {item.path: (item.size, item.blob_id) for item in tree if isinstance(item, RepoFile)}
    return [TextFile(path, *known[name]) for path, name in zip(paths, names, strict=True)]


def _paths(repository: str, commit: str | None, config: str, split: str) -> list[str]:
    from datasets import load_dataset_builder

    splits = load_dataset_builder(repository, config or None, revision=commit).config.data_files
    if not splits:  # `datasets` has fallen back on what it once prepared, which names no files
        raise ConnectionError("it cannot be reached")
    if (split := split or "train") not in splits:
        raise UsageError(
            f"{repository} has no split {split!r}, only {[*map(str, splits)]}. Write hf:{repository}:{config}:SPLIT."
        )
    return [*map(str, splits[split])]
