"""The typed record of a run, and of each of its launches. This file imports no torch."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.files import write_whole
from torchtitan_tst.runs.families import FAMILIES, Family
from torchtitan_tst.runs.learning_rate import step_before_decay
from torchtitan_tst.timeline import Timeline

VERSION = 1
# What a description holds besides the config's sections.
DERIVED = (
    *("version", "model_args", "schedule", "tables", "sizes", "ranks", "rows_per_step", "lr_phases"),
    *("fingerprints", "train_tokens", "device", "branched_from", "working_folder", "earlier_settings"),
    *("initial_weights", "family", "document_markers", "tokenizer_probe", "pretrained", "bigram_markers"),
    *("batch_sizes", "versions"),
)
# What a run had of the settings that its description is too old to list, where another value gives another result.
UNLISTED = {
    "optimizer.no_weight_decay": [],
    "optimizer.lr_scale_from": [],
    "training.global_batch_size_from": [],
    "data.weights_from": [],
    "loss.z_loss": 0.0,
    "stem.bigram_rows": 0,
    "stem.optimizer": "adamw",
}
INITIAL_LOAD = "checkpoint.initial_load_"


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def as_json_values(value: Any) -> Any:
    """What `value` would be after a round trip through JSON, so that it compares with a stored one."""
    return json.loads(json.dumps(value, default=str))


@dataclass(frozen=True)
class Markers:
    """The tokens that a model saw around the text of its training documents."""

    start: tuple[int, ...]
    """Those before it, usually BOS or none."""
    end: int | None
    """The one after it: EOS, or the next document's BOS."""


@dataclass(frozen=True)
class Description:
    """A launch's resolved config, with the model's shape and the data's fingerprints.

    A dump folder has that of its latest launch, and each checkpoint has that of the launch that saved it.
    """

    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Description":
        """Refuses a file that is missing, damaged, someone else's or from a later release."""
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{path.parent} is not a run's dump folder. Cannot read {path}: {error}"
            ) from error
        if isinstance(values, dict) and isinstance(values.get("version"), int):
            refuse_newer_format(path, values["version"], VERSION)
        if not isinstance(values, dict) or not {"model_args", "fingerprints"} <= values.keys():
            raise UsageError(
                f"{path.parent} is not a run's dump folder: its {path.name} is not one that we wrote."
            )
        return cls(values)

    def write(self, path: Path) -> None:
        """Replace `path`, whole or not at all."""
        write_whole(path, json.dumps(self.values, indent=2).encode() + b"\n")

    @property
    def settings(self) -> dict[str, Any]:
        """The config, by keys such as `optimizer.lr`."""
        return UNLISTED | flatten(
            {name: section for name, section in self.values.items() if name not in DERIVED}
        )

    @property
    def model_args(self) -> dict[str, Any]:
        """The model's shape, by TorchTitan's names."""
        return self.values["model_args"]

    @property
    def family(self) -> Family | None:
        """The one whose function the model computes, if any. Older descriptions have only the train spec's name."""
        return FAMILIES.get(self.values.get("family", self.values["model"]["name"]))

    @property
    def model_name(self) -> str:
        """The train spec and its flavor, such as `llama3 tst-270m`."""
        return "{name} {flavor}".format_map(self.values["model"])

    @property
    def document_markers(self) -> Markers | None:
        """How the training data was marked. None in an older description, and for a train spec's own loader."""
        stored = self.values.get("document_markers")
        return Markers(tuple(stored["start"]), stored["end"]) if stored else None

    @property
    def bigram_markers(self) -> list[int]:
        """For tables with bigram rows, the tokens at which a pair starts afresh. See `formula.bigram_ids`."""
        return self.values["bigram_markers"]

    @property
    def masks_documents(self) -> bool:
        """Whether attention stayed within each document."""
        return self.model_args.get("attn_mask_type") == "block_causal"

    @property
    def tokenizer_probe(self) -> str | None:
        """A digest of what the training tokenizer made of a fixed text. None in an older description."""
        return self.values.get("tokenizer_probe")

    @property
    def pretrained(self) -> dict[str, Any] | None:
        """If the weights go back to a Hugging Face model: `generation`, that model's generation settings."""
        older: Any = {"generation": {}} if self.values["checkpoint"]["initial_load_in_hf"] else None
        return self.values.get("pretrained", older)

    @property
    def seq_len(self) -> int:
        """The positions of a training sequence."""
        return self.values["training"]["seq_len"]

    @property
    def context_length(self) -> int:
        """The longest text that the model is meant for."""
        return max(self.seq_len, self.values["model"].get("context_length") or 0)

    @property
    def switch_step(self) -> int:
        """The last superposition step, or 0."""
        return self.values["schedule"]["switch_step"]

    @property
    def steps(self) -> int:
        """The run's last step."""
        return self.values["training"]["steps"]

    @property
    def step_before_decay(self) -> int | None:
        """The step whose checkpoint is kept so that the run can be extended, if its schedule has one."""
        return step_before_decay(self.values["lr_phases"])

    @property
    def batch_sizes(self) -> Timeline[int]:
        """The global batch size of each step, past ones included. An older description knows only its launch's."""
        return Timeline.of(self.values["rows_per_step"], self.values.get("batch_sizes", ()))

    def changed(self, settings: Mapping[str, Any]) -> "Description":
        """A copy with other values for some keys, such as `optimizer.lr` or `schedule.switch_step`."""
        values = deepcopy(self.values)
        for key, value in settings.items():
            section, name = key.split(".")
            values[section][name] = value
        return Description(values)

    @property
    def checkpoint_folder(self) -> str:
        """Relative to the dump folder, unless it is absolute."""
        return self.values["checkpoint"]["folder"]

    @property
    def earlier_settings(self) -> list[str]:
        """Optimizer settings that earlier steps had, such as `optimizer.lr = 0.01 until step 400`."""
        return self.values.get("earlier_settings", [])

    @property
    def initial_weights(self) -> Path | None:
        """The folder of the weights that the run's first launch started from, if they were not random."""
        if "initial_weights" in self.values:
            return self.values["initial_weights"] and Path(self.values["initial_weights"])
        return initial_weights_in(self.settings)

    def data(self, key: str) -> list[str]:
        """The entries of `data.train` or `data.validation`, so that they work from any working folder."""
        launched_in = Path(self.values.get("working_folder", "."))
        return [from_anywhere(entry, launched_in) for entry in self.values["data"][key]]


def initial_weights_in(settings: Mapping[str, Any]) -> Path | None:
    """The folder of initial weights that a flat config names. Hugging Face's may lie beside the tokenizer."""
    beside = settings["model.hf_assets_path"] if settings[INITIAL_LOAD + "in_hf"] else None
    return Path(path).absolute() if (path := settings[INITIAL_LOAD + "path"] or beside) else None


def from_anywhere(entry: str, working_folder: Path) -> str:
    """A relative path or glob as an absolute one. A name on the hub, or a path that is gone, stays as it is."""
    relative = not Path(entry).is_absolute() and entry not in ("", ".")
    found = (working_folder / entry).exists() or (relative and any(working_folder.glob(entry)))
    return str((working_folder / entry).absolute()) if found else entry


@dataclass(frozen=True)
class Launch:
    """One line of `launches.jsonl`. `changes` has the old and the new value of each setting that changed."""

    time: str
    first_step: int
    ranks: int
    device: str
    changes: dict[str, list[Any]] = field(default_factory=dict)
    rolled_back: bool = False
    not_loaded: list[str] = field(default_factory=list)
    extended: bool = False
    """It rolled back to before the decay, because the run had been made longer."""
    scheduled: dict[str, list[str]] = field(default_factory=dict)
    """The settings that change the run's course at later steps."""
    live: bool = False
    """No launch began here: the running one made these changes, on request."""
    version: int = VERSION

    def to_line(self) -> bytes:
        """As JSON, with its line break."""
        return json.dumps(asdict(self)).encode() + b"\n"


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A key that only one of them has came with another release or config module, and is not a change."""
    return {key: [old[key], value] for key, value in new.items() if old.get(key, value) != value}
