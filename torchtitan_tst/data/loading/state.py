"""What a checkpoint holds of the loader, and whether a run may continue from it."""

import json
import pickle
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from torchtitan_tst import pickles
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.errors import UsageError, refuse_newer_format

VERSION = 2
KEY = "order"
SETTINGS = {
    "kind": "Where the data comes from",
    "tokenizer": "The tokenizer (model.hf_assets_path)",
    "files": "The content of data.train",
    "samples": "The content of data.train",
    "special_tokens": "data.parse_special_tokens",
    "dataset": "training.dataset",
    "weights": "data.weights",
    "superposition_weights": "data.superposition_weights (or data.weights before the switch)",
    "seed": "data.seed",
    "seq_len": "training.seq_len",
    "ranks": "The number of data-parallel ranks, which only token shards let change,",
}
"""What decides the order: the key that is saved, and the name that a user knows it by."""
NEW_STAGE = (
    "Restore it, or to start on new data from this checkpoint, run with "
    "--checkpoint.exclude_from_loading dataloader."
)


class OtherContent(UsageError):
    """The files of `data.train` hold something else than the checkpoint was reading."""


@dataclass(frozen=True)
class LoaderState:
    """How far a loader has read, and the settings that a resumed run must keep to read in the same order."""

    settings: dict[str, Any] = field(default_factory=dict)
    """The values of `SETTINGS` that have decided the order so far."""
    skips: list[tuple[int, int]] = field(default_factory=list)
    superposition_rows: int = 0
    next_token_rows: int = 0
    """The sequences read in each phase, over all ranks and with dropped batches. The names are stored."""
    span: int = 1
    """That of the superposition sequences."""
    streams: Any = None
    """This rank's place in its text, in built-in types. Shards need none."""
    pins: Pins = field(default_factory=Pins)

    def flatten(self, rank: int) -> dict[str, str | bytes]:
        """The state as checkpoint entries: JSON that all ranks share, and this rank's place in its text, if any."""
        shared = {name: value for name, value in vars(self).items() if name != "streams"}
        shared["pins"] = asdict(self.pins)
        flat: dict[str, str | bytes] = {KEY: json.dumps({"version": VERSION, **shared})}
        if self.streams is not None:
            flat[f"streams_{rank}"] = pickle.dumps(self.streams)
        return flat

    @classmethod
    def restore(cls, lookup: Callable[[str], Any], rank: int) -> "LoaderState":
        """`lookup` gives a value that `flatten` made on any rank, or None."""
        shared = json.loads(lookup(KEY))
        refuse_newer_format("The checkpoint's loader state", version := shared.pop("version"), VERSION)
        shared["pins"] = Pins(version_1=True) if version == 1 else Pins(**shared["pins"])
        streams = lookup(f"streams_{rank}")
        return cls(**shared, streams=None if streams is None else pickles.loads(streams))

    def check(self, settings: dict[str, Any]) -> None:
        """Refuse, by name, a setting that differs from the saved one."""
        for name, saved in self.settings.items():
            if (now := settings.get(name, saved)) != saved:
                raise (OtherContent if name in ("files", "samples") else UsageError)(
                    f"{SETTINGS[name]} has changed since the checkpoint: {saved} then, {now} now. {NEW_STAGE}"
                )
