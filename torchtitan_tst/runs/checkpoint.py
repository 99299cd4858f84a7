"""Read a checkpoint: its description, its small values, single tensors, or all of it.

Every read is checked. DCP stores each item as a zip archive, which has a checksum that torch never looks at.
"""

import io
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, Metadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from torchtitan_tst import pickles
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.folder import DESCRIPTION, METADATA, OWN_DESCRIPTION, TOKENIZER, RunFolder
from torchtitan_tst.stock_guard import Guard
from torchtitan_tst.torch_internals import check_items


class _Reader(dcp.FileSystemReader):
    def __init__(self, saved: "SavedState") -> None:
        super().__init__(saved.path)
        self.saved = saved
        self.metadata = saved.metadata  # now, since torch 2.11 hides an error of `read_metadata`
        check_items(self, self._check_item)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def _check_item(self, content: bytes, file_name: str) -> None:
        try:
            is_intact = zipfile.ZipFile(io.BytesIO(content)).testzip() is None
        except Exception:  # a damaged header can make zipfile raise almost anything
            is_intact = False
        if not is_intact:
            raise self.saved.damaged(file_name, "a checksum does not match")

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Any:
        try:
            return super().read_data(plan, planner)
        except FileNotFoundError as error:
            raise self.saved.damaged(Path(error.filename).name, "it is missing") from error
        except KeyError as error:
            raise self.saved.damaged(METADATA, "its entries do not agree") from error


class _PlainValues(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        # The default would unpickle anything, so it gets only bytes that we made.
        torch.save(pickles.load_saved_value(value.getvalue()), plain := io.BytesIO())
        super().load_bytes(read_item, io.BytesIO(plain.getvalue()))


class GuardedSave(dcp.DefaultSavePlanner):
    """Saves as usual, and keeps stock TorchTitan from reading a model that has `what`. See `stock_guard`."""

    def __init__(self, what: str) -> None:
        super().__init__()
        self.what = what

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], Metadata]:
        """DCP calls this on one rank, to make the metadata."""
        plans, metadata = super().create_global_plan(all_plans)
        metadata.planner_data[__package__] = Guard(self.what)
        return plans, metadata


@dataclass(frozen=True)
class SavedState:
    """A complete checkpoint folder. Keys are flat, as in `dataloader.dp_rank_0` or `train_state.step`."""

    path: Path

    @cached_property
    def metadata(self) -> Metadata:
        """DCP's index of the items."""
        try:
            metadata = pickles.loads((self.path / METADATA).read_bytes())
        except UsageError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise self.damaged(METADATA, f"{type(error).__name__}: {error}") from error
        if not isinstance(metadata, Metadata):
            raise self.damaged(METADATA, "it is not a checkpoint's")
        return metadata

    @property
    def entries(self) -> dict[str, STORAGE_TYPES]:
        """Each key, with its size and dtype if it is a tensor."""
        return self.metadata.state_dict_metadata

    @property
    def describes_itself(self) -> bool:
        """False for a checkpoint of the first release, or of stock TorchTitan."""
        return (self.path / OWN_DESCRIPTION).exists()

    def description(self, run: Path | None = None) -> Description | None:
        """That of the launch that saved it. Failing that, of the latest launch in the dump folder `run`."""
        if self.describes_itself:
            try:
                return Description.read(self.path / OWN_DESCRIPTION)
            except UsageError as error:
                if error.__cause__ is None:  # it is readable, but newer
                    raise
                raise self.damaged(OWN_DESCRIPTION, str(error.__cause__)) from error
        run = run or self.path.absolute().parent.parent
        is_ours = (run / DESCRIPTION).is_file() and b'"fingerprints"' in (run / DESCRIPTION).read_bytes()
        return RunFolder(run).description() if is_ours else None

    def tokenizer(self, run: Path) -> Path:
        """The folder of the tokenizer that it was trained with."""
        return self.path / TOKENIZER if (self.path / TOKENIZER).is_dir() else RunFolder(run).tokenizer

    @property
    def stem(self) -> dict[str, Any] | None:
        """The layers, mode and any bigram rows of its tables, from the names and shapes of its weights."""
        layers = sorted(int(key.split(".")[1]) for key in self.entries if key.startswith("stem_tables."))
        if not layers:
            return None
        has_gate, has_up = (f"layers.{layers[0]}.feed_forward.{name}.weight" in self for name in ("w1", "w3"))
        method = {"layers": layers, "mode": "gate" if not has_gate else "add" if has_up else "up"}
        entries: Any = self.entries
        beyond = entries[f"stem_tables.{layers[0]}"].size[0] - entries["tok_embeddings.weight"].size[0]
        return method | ({"bigram_rows": beyond} if beyond else {})

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __getitem__(self, key: str) -> Any:
        """The value of one entry that is not a tensor."""
        values: dict[str, Any] = {key: None}
        planner = _PlainValues()
        planner.set_up_planner(values, self.metadata, is_coordinator=True)
        self._reader.read_data(planner.create_local_plan(), planner)
        return values[key]

    def tensor(self, key: str, part: slice | None = None, dim: int = 0) -> Tensor:
        """One tensor, or a `part` of it along `dim`, without the other ranks."""
        entry: Any = self.entries[key]
        offsets, sizes = [0] * len(entry.size), list(entry.size)
        if part:
            offsets[dim], sizes[dim] = part.start, part.stop - part.start
        planner, tensor = dcp.DefaultLoadPlanner(), torch.empty(sizes, dtype=entry.properties.dtype)
        planner.lookup_tensor = lambda index: tensor  # type: ignore[method-assign]
        wanted = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        self._reader.read_data(dcp.LoadPlan(create_read_items_for_chunk_list(key, entry, [wanted])), planner)
        return tensor

    def load(self, state: dict[str, Any]) -> None:
        """Fill `state` in place, as `dcp.load` does. All ranks call it, and all hear of any one's failure."""
        try:
            dcp.load(state, storage_reader=_Reader(self), planner=_PlainValues())
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            message = str(cause) if isinstance(cause, UsageError) else f"Cannot load {self.path}: {cause}"
            raise UsageError(message) from error

    def damaged(self, file_name: str, why: str) -> UsageError:
        """The error for one of its files, with the way back."""
        steps = RunFolder(self.path.parent, ".").saved_steps()
        this = next((step for step, path in steps.items() if path.name == self.path.name), 0)
        back = "No earlier checkpoint is beside it, so restore the file from a backup."
        if earlier := [step for step in steps if step < this]:
            back = (
                f"The checkpoint before it is step {earlier[-1]}. To train from there, add --checkpoint.load_step "
                f"{earlier[-1]}. To export or score it, add --step {earlier[-1]}."
            )
        return UsageError(f"{self.path / file_name} is damaged: {why}. {back}")

    @cached_property
    def _reader(self) -> _Reader:
        reader = _Reader(self)
        reader.set_up_storage_reader(self.metadata, is_coordinator=True)
        return reader
