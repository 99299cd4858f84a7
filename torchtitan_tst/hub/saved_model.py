"""Read a run's model out of its dump folder under Hugging Face's names, one tensor at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from torchtitan_tst.data.text.tokenizer_folder import has_vocabulary, load_encoder, read_settings
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.names import as_hugging_face
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.runs.description import Description, Markers, changes_between
from torchtitan_tst.runs.folder import METADATA, RunFolder
from torchtitan_tst.runs.hf_config import to_hf_config
from torchtitan_tst.runs.markers import encoder_markers, probe_digest, under_document_mask
from torchtitan_tst.runs.record import Record
from torchtitan_tst.runs.saved_tables import catch_up_

BACKBONE = ("tok_embeddings.", "layers.", "norm.", "output.")


@dataclass(frozen=True)
class SavedModel:
    """One checkpoint of a run, with the description that it was saved under."""

    folder: Path
    description: Description
    step: int
    saved: SavedState
    other_tokenizer: Path | None = None  # stands in for a train spec's own
    earlier: tuple["SavedModel", ...] = ()  # checkpoints whose weights are averaged with this one's

    @classmethod
    def open(cls, run_dir: Path, step: int | None = None) -> "SavedModel":
        """The latest checkpoint, or the one of `step`, which may then be from before the switch."""
        folder = RunFolder.open(run_dir)
        steps = folder.saved_steps()
        if not steps:
            raise UsageError(f"{folder.checkpoints} has no complete checkpoint.")
        if step is not None and step not in steps:
            raise UsageError(f"{folder.checkpoints} has no step {step}. It has {', '.join(map(str, steps))}.")
        chosen = max(steps) if step is None else step
        saved = SavedState(steps[chosen])
        description = saved.description(run_dir)
        assert description is not None
        model = cls(run_dir, description, chosen, saved)
        switch_step = model._record.schedule.switch_step if model._record else description.switch_step
        if step is None and 0 < chosen <= switch_step:
            raise UsageError(
                f"The latest checkpoint of {run_dir}, step {chosen}, is still in superposition, which ends "
                f"after step {switch_step}. Train on, or ask for it with --step {chosen}."
            )
        return model

    def averaged(self, count: int) -> "SavedModel":
        """The mean of this checkpoint and those before it, `count` in all. None may be from superposition."""
        if count == 1:
            return self
        saved = RunFolder.open(self.folder).saved_steps()
        steps = [step for step in saved if self.description.switch_step < step <= self.step]
        if len(steps) < count:
            raise UsageError(
                f"--average {count} needs that many checkpoints after the switch, up to step {self.step}, and "
                f"{self.folder} has {steps or 'none'}. Lower --average. To keep more, raise checkpoint.keep_latest_k."
            )
        if not self.keys:
            raise UsageError(
                f"--average cannot read step {self.step}, which is in Hugging Face's format. Give --step."
            )
        return replace(self, earlier=tuple(SavedModel.open(self.folder, step) for step in steps[-count:-1]))

    @property
    def steps(self) -> list[int]:
        """Those of the checkpoints that its weights are the mean of."""
        return [*(model.step for model in self.earlier), self.step]

    @cached_property
    def keys(self) -> list[str]:
        """Empty for a checkpoint that `checkpoint.last_save_in_hf` wrote."""
        return list(self.saved.entries) if (self.saved.path / METADATA).is_file() else []

    @cached_property
    def _record(self) -> Record | None:
        return Record.read(self.saved) if "train_state.step" in self.keys else None

    @cached_property
    def tokenizer(self) -> Path:
        """The folder of the one that it was trained with. Refuses files that give other tokens than training did."""
        folder, probe = (
            self.other_tokenizer or self.saved.tokenizer(self.folder),
            self.description.tokenizer_probe,
        )
        if has_vocabulary(folder) and probe in (None, probe_digest(load_encoder(folder))):
            return folder
        raise UsageError(
            f"{folder} does not hold the tokenizer that {self.folder} was trained with. If its train spec builds its "
            "own, save one that gives the same tokens as a tokenizer.json, and run `tst export --tokenizer FOLDER`. "
            "Every command takes that export."
        )

    @property
    def markers(self) -> Markers:
        """How its documents were marked. Without a record of that, as its tokenizer marks them."""
        if recorded := self.description.document_markers:
            return recorded
        encoder = load_encoder(self.tokenizer)
        markers = encoder_markers(encoder)
        separator = encoder.bos_id if encoder.eos_id is None else encoder.eos_id
        return under_document_mask(markers, separator) if self.description.masks_documents else markers

    @property
    def generation(self) -> dict[str, Any]:
        """The generation settings of the model that it started from, or else those beside its tokenizer."""
        pretrained = self.description.pretrained or {}
        return pretrained.get("generation") or read_settings(self.tokenizer, "generation_config.json")

    @property
    def stem(self) -> dict[str, Any] | None:
        """The layers and mode of its tables, if it has any."""
        return self.saved.stem if self.keys else None

    def hf_config(self) -> dict[str, Any]:
        """The config of the stock class, which knows nothing of tables or expert biases."""
        description = self.description
        # A checkpoint of the first release has only the folder's description, which a later launch could replace.
        for key, (was, now) in changes_between(
            self._record.model if self._record else {}, description.model_args
        ).items():
            raise UsageError(
                f"{self.saved.path} was trained with model.{key} = {was!r}, but the config.json of {self.folder} says "
                f"{now!r}: another launch has replaced it. Restore that file and the tokenizer."
            )
        config = to_hf_config(description.family, description.model_name, description.model_args)
        return {**config, "max_position_embeddings": description.context_length}

    def backbone(self) -> Iterator[tuple[str, Tensor]]:
        """Every weight of the stock class that the checkpoint has."""
        if not self.keys:
            for path in sorted(self.saved.path.glob("*.safetensors")):
                with safe_open(path, "pt") as file:
                    yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        family, args = self.description.family, self.description.model_args
        assert family is not None  # `hf_config` has refused any other
        for key in sorted(self.keys):
            is_tied_head = key == "output.weight" and args["enable_weight_tying"]
            if key.startswith(BACKBONE) and not is_tied_head and not _is_expert_bias(key):
                yield from as_hugging_face(key, self._weight(key), family, args)

    def expert_biases(self) -> dict[int, Tensor]:
        """Each MoE layer's balancing bias, or none if they would not change the routing."""
        biases = {int(key.split(".")[1]): self._weight(key) for key in self.keys if _is_expert_bias(key)}
        return biases if any(bias.any() for bias in biases.values()) else {}

    def table(self, layer: int) -> Tensor:
        """A layer's table, with every row caught up."""
        return self._mean(lambda model: model._own_table(layer))

    def _weight(self, key: str) -> Tensor:
        return self._mean(lambda model: model.saved.tensor(key))

    def _mean(self, read: Callable[["SavedModel"], Tensor]) -> Tensor:
        """Holds the sum and one checkpoint's tensor at a time."""
        if not self.earlier:
            return read(self)
        total = read(self).float()
        for model in self.earlier:
            total += read(model)
        return total.div_(len(self.steps))

    def _own_table(self, layer: int) -> Tensor:
        """The moments are read one rank's columns at a time."""
        key = f"stem_tables.{layer}"
        table = self.saved.tensor(key)
        entry: Any = self.saved.entries[key]
        for start, width in {(chunk.offsets[1], chunk.sizes[1]) for chunk in entry.chunks}:
            columns = slice(start, start + width)
            catch_up_(self.saved, layer, columns, part := table[:, columns].contiguous())
            table[:, columns] = part
        return table


def _is_expert_bias(key: str) -> bool:
    return key.startswith("layers.") and key.endswith(".moe.expert_bias")
