"""Read a run's model out of its dump folder under Hugging Face's names, one tensor at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torchtitan.models.llama3.model.state_dict_adapter import Llama3StateDictAdapter
from torchtitan.models.qwen3.model.state_dict_adapter import Qwen3StateDictAdapter

from torchtitan_tst.errors import UsageError
from torchtitan_tst.stem.adamw import Table
from torchtitan_tst.stem.store import Store
from torchtitan_tst.titan import folder
from torchtitan_tst.titan.architecture import to_hf_config
from torchtitan_tst.titan.record import Record
from torchtitan_tst.titan.resume import SavedState, saved_steps
from torchtitan_tst.titan.stem_checks import saved_method
from torchtitan_tst.titan.stem_optimizer import CLOCKS, moment_keys, unpack_clocks

ADAPTERS = {"llama3": Llama3StateDictAdapter, "qwen3": Qwen3StateDictAdapter}
BACKBONE = ("tok_embeddings.", "layers.", "norm.", "output.")


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    config: dict[str, Any]  # the run's config.json
    step: int
    saved: SavedState

    @classmethod
    def open(cls, run_dir: Path, step: int | None = None) -> "SavedModel":
        """The latest checkpoint, or the one of `step`, which may then be from before the switch."""
        config = _read_config(run_dir)
        checkpoints = run_dir / config["checkpoint"]["folder"]
        steps = saved_steps(checkpoints)
        if not steps:
            raise UsageError(f"{checkpoints} has no complete checkpoint.")
        if step is not None and step not in steps:
            raise UsageError(f"{checkpoints} has no step {step}. It has {', '.join(map(str, steps))}.")
        chosen = max(steps) if step is None else step
        model = cls(run_dir, config, chosen, SavedState(steps[chosen]))
        if step is None and 0 < chosen <= model.switch_step:
            raise UsageError(
                f"The latest checkpoint of {run_dir}, step {chosen}, is still in superposition, which ends "
                f"after step {model.switch_step}. Train on, or ask for it with --step {chosen}."
            )
        return model

    @cached_property
    def keys(self) -> list[str]:
        """Empty for a checkpoint that `checkpoint.last_save_in_hf` wrote."""
        return list(self.saved.entries) if (self.saved.path / ".metadata").is_file() else []

    @property
    def switch_step(self) -> int:
        if "train_state.step" in self.keys:
            with self._reading():
                return Record.read(self.saved).schedule.switch_step
        return self.config["schedule"]["switch_step"]

    @property
    def stem(self) -> dict[str, Any] | None:
        return saved_method(self.saved) if self.keys else None

    def hf_config(self) -> dict[str, Any]:
        """The config of the stock class, which knows nothing of tables or expert biases."""
        model = self.config["model"]
        longest = max(self.config["training"]["seq_len"], model.get("context_length") or 0)
        config = to_hf_config(model["name"], model["flavor"], self.config["model_args"])
        return {**config, "max_position_embeddings": longest}

    def backbone(self) -> Iterator[tuple[str, Tensor]]:
        """Every weight of the stock class that the checkpoint has."""
        if not self.keys:
            for path in sorted(self.saved.path.glob("*.safetensors")):
                with safe_open(path, "pt") as file:
                    yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        args = SimpleNamespace(**self.config["model_args"])
        args.moe_args = SimpleNamespace(**getattr(args, "moe_args", {}))
        adapter = ADAPTERS[self.config["model"]["name"]](args, None)
        for key in sorted(self.keys):
            if key.startswith(BACKBONE) and not (key == "output.weight" and args.enable_weight_tying):
                yield from adapter.to_hf({key: self._read(key)}).items()

    def expert_biases(self) -> dict[int, Tensor]:
        """Each MoE layer's balancing bias, or none if they would not change the routing."""
        biases = {int(key.split(".")[1]): self._read(key) for key in self.keys if _is_expert_bias(key)}
        return biases if any(bias.any() for bias in biases.values()) else {}

    def table(self, layer: int) -> Tensor:
        """A layer's table, with every row caught up. The moments are read one rank's columns at a time."""
        key = f"stem_tables.{layer}"
        table = self._read(key)
        if f"optimizer.{CLOCKS}" not in self.saved:  # a weights-only checkpoint is settled before it is saved
            return table
        with self._reading():
            state = unpack_clocks(self.saved[f"optimizer.{CLOCKS}"])
        entry: Any = self.saved.entries[key]
        for start, width in {(chunk.offsets[1], chunk.sizes[1]) for chunk in entry.chunks if chunk.sizes[1]}:
            columns = slice(start, start + width)
            moments = (self._read(f"optimizer.{name}", columns) for name in moment_keys(layer))
            part = Table(table[:, columns].contiguous(), *moments)
            store = Store({layer: part}, state["betas"], state["eps"])
            store.load_clock_state(state)
            store.settle()
            table[:, columns] = part.weight
        return table

    @cached_property
    def _reader(self) -> dcp.FileSystemReader:
        reader = dcp.FileSystemReader(self.saved.path)
        reader.set_up_storage_reader(reader.read_metadata(), is_coordinator=True)
        return reader

    def _read(self, key: str, columns: slice | None = None) -> Tensor:
        """`dcp.load` would parse the whole checkpoint's metadata for every tensor, and cannot read a part."""
        entry: Any = self.saved.entries[key]
        offsets, sizes = [0] * len(entry.size), list(entry.size)
        if columns:
            offsets[1], sizes[1] = columns.start, columns.stop - columns.start
        planner = dcp.DefaultLoadPlanner()
        tensor = torch.empty(sizes, dtype=entry.properties.dtype)
        planner.lookup_tensor = lambda index: tensor  # type: ignore[method-assign]
        wanted = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        with self._reading():
            self._reader.read_data(
                dcp.LoadPlan(create_read_items_for_chunk_list(key, entry, [wanted])), planner
            )
        return tensor

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, EOFError, dcp.CheckpointException) as error:
            cause = str(error).strip().splitlines()[-1]
            raise UsageError(f"{self.saved.path} is damaged ({cause}). Try an earlier --step.") from error


def _is_expert_bias(key: str) -> bool:
    return key.startswith("layers.") and key.endswith(".moe.expert_bias")


def _read_config(run_dir: Path) -> dict[str, Any]:
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{run_dir} is not a run's dump folder. Its config.json: {error}") from error
    if not isinstance(config, dict) or "model_args" not in config:
        raise UsageError(f"{run_dir} is not a run's dump folder. Name the run's job.dump_folder.")
    if config["version"] > folder.VERSION:
        raise UsageError(f"{run_dir} was made by a newer torchtitan-tst. Upgrade it to open this run.")
    return config
