"""List the files of a data set on the Hugging Face hub, at one commit."""

import os
from functools import partial

from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.retry import cause_of, retrying
from torchtitan_tst.data.text.text_file import SUFFIXES, TextFile, split_hub_path
from torchtitan_tst.errors import UsageError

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
    pinned = pins.revisions.get(entry)
    listing = partial(_list_files, repository, pinned or revision or None, config, split or "train")
    try:
        # Work that has begun waits for the hub. A first call fails at once, as on a machine with no network.
        files = retrying(name, listing) if pinned else listing()
    except UsageError:
        raise
    except Exception as error:  # The hub client's errors have no common base.
        at = f" at {pinned}, the commit that this work began with" if pinned else ""
        raise UsageError(
            f"{name!r} is not here, and the hub did not give that data set{at}: {cause_of(error)}."
        ) from error
    if odd := [file.path for file in files if file.suffix not in SUFFIXES]:
        raise UsageError(f"{odd[0]} is not JSON Lines, Parquet, Arrow or plain text.")
    if files[0].hub_id:
        pins.revisions[entry] = split_hub_path(files[0].path)[1]
    return files


def _list_files(repository: str, revision: str | None, config: str, split: str) -> list[TextFile]:
    from datasets import load_dataset_builder
    from huggingface_hub import HfApi, RepoFile

    splits = load_dataset_builder(repository, config or None, revision=revision).config.data_files
    if not splits:  # `datasets` has fallen back on what it once prepared, which names no files
        raise ConnectionError("it cannot be reached")
    if split not in splits:
        raise UsageError(
            f"{repository} has no split {split!r}, only {[*map(str, splits)]}. "
            f"Write hf:{repository}:{config}:SPLIT."
        )
    paths = [*map(str, splits[split])]
    if os.path.isdir(repository):  # a clone, which `datasets` reads as it would the hub
        return [TextFile(path, os.path.getsize(path)) for path in paths]
    repository, commit, _ = split_hub_path(paths[0])
    names = [split_hub_path(path)[2] for path in paths]
    folder = os.path.commonpath([os.path.dirname(name) for name in names])
    tree = HfApi().list_repo_tree(repository, folder, recursive=True, revision=commit, repo_type="dataset")
    known = {item.path: (item.size, item.blob_id) for item in tree if isinstance(item, RepoFile)}
    return [TextFile(path, *known[name]) for path, name in zip(paths, names, strict=True)]
