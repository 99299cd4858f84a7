"""TorchTitan's named data sets (`training.dataset`): its documents in its order, tokenized in batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any

from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from torchtitan.hf_datasets.text_datasets import DATASETS

from torchtitan_tst import pickles
from torchtitan_tst.data.loading.sources import Source
from torchtitan_tst.data.loading.state import NEW_STAGE, LoaderState
from torchtitan_tst.data.loading.stream import CHUNK, Chunk, StreamState
from torchtitan_tst.data.text.documents import batched
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.errors import UsageError


@dataclass(frozen=True)
class DatasetTexts:
    """A position is what TorchTitan saves: `sample_idx` for a table, and `data` for a streamed data set."""

    name: str
    dataset: Any
    text_of: Callable[[Any], str]

    def chunks(self, position: dict[str, Any] | None) -> Iterator[Chunk]:
        """Yield batches of documents from `position` on, epoch after epoch, each with the place that follows it."""
        dataset, table = self.dataset, isinstance(self.dataset, Dataset)
        done = position["sample_idx"] if table and position else 0
        if position and not table:
            # A saved state is ignored unless the data set is in the epoch that it was saved in.
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(position["data"].get("epoch", 0))
            dataset.load_state_dict(position["data"])
        empty = position is None
        while True:
            samples = dataset if not done else dataset.skip(done) if done < len(dataset) else ()
            for texts in batched(self.texts(samples), len, CHUNK):
                done += len(texts) if table else 0
                yield texts, {"sample_idx": done} if table else {"data": dataset.state_dict()}
                empty = False
            if empty:
                raise UsageError(f"{self.name} has no documents for one of the ranks. Give it more.")
            done, empty = 0, True
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(dataset.epoch + 1)

    def texts(self, samples: Any) -> Iterator[str]:
        """Yield each sample's text. Raise `UsageError` if it is missing or is not a string."""
        for sample in samples:
            try:
                text = self.text_of(sample)
            except KeyError as error:
                raise UsageError(
                    f"{self.name} has no field {error}. Its fields are {list(sample)}."
                ) from error
            if not isinstance(text, str):
                raise UsageError(f"{self.name} has a text that is {text!r:.40}. data.train leaves out nulls.")
            yield text


def open_dataset(section: str, name: str, path: str | None) -> DatasetTexts:
    """The whole of the data set that `[training]` or `[validation]` names."""
    instead = "data.train" if section == "training" else "data.validation"
    if name.lower() not in DATASETS:
        raise UsageError(f"{section}.dataset is {name!r}. Choose from {list(DATASETS)}, or set {instead}.")
    known = DATASETS[name.lower()]
    try:
        dataset = known.loader(path or known.path)
    except Exception as error:  # A loader is the user's code, and the hub's errors have no common base.
        raise UsageError(
            f"Cannot load {section}.dataset {name!r} from {path or known.path}: {error}\n"
            f"Set {section}.dataset_path, or name your data in {instead}."
        ) from error
    return DatasetTexts(f"{section}.dataset {name}", dataset, known.sample_processor)


def dataset_source(name: str, path: str | None, encoder: Encoder, rank: int, ranks: int) -> Source:
    """One rank's share of a TorchTitan data set. Unless it is streamed, a sample gives an estimate of its tokens."""
    whole = open_dataset("training", name, path)
    identity, tokens = f"{name.lower()} in {PurePath(path or DATASETS[name.lower()].path).name}", None
    if isinstance(whole.dataset, Dataset):
        size = len(whole.dataset)
        if size < ranks:
            raise UsageError(f"{whole.name} has {size} documents, too few for {ranks} data-parallel ranks.")
        spread = islice(whole.dataset.select(range(0, size, -(-size // 256))), 256)
        sample = encoder.encode(list(whole.texts(spread)))
        identity, tokens = f"{identity}, {size} documents", sum(map(len, sample)) * size // len(sample)
    share = DatasetTexts(whole.name, split_dataset_by_node(whole.dataset, rank, ranks), whole.text_of)
    return Source(whole.name, share, identity, tokens)


def from_stock(saved: bytes, source: Source, sequences: int) -> LoaderState:
    """Continue from where TorchTitan's own loader stood after `sequences` sequences, counted over all ranks."""
    position = pickles.loads(saved).get("dataset_state")
    assert isinstance(source.content, DatasetTexts)
    if not position or ("sample_idx" in position) != isinstance(source.content.dataset, Dataset):
        raise UsageError(
            "training.dataset or training.dataloader.num_workers has changed since the checkpoint. "
            + NEW_STAGE
        )
    carried = position.pop("token_buffer")
    return LoaderState(next_token_rows=sequences, streams={0: vars(StreamState(position, 0, carried))})
