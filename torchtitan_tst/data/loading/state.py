"""What a checkpoint holds of the loader, and whether a run may continue from it."""

import json
import pickle
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from torchtitan_tst import pickles
from torchtitan_tst.data.loading.mix import Mix
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.errors import UsageError, refuse_newer_format

VERSION = 3
KEY = "order"
SETTINGS = {
    "kind": "Where the data comes from",
    "tokenizer": "The tokenizer (model.hf_assets_path)",
    "files": "The content of data.train",
    "samples": "The content of data.train",
    "special_tokens": "data.parse_special_tokens",
    "dataset": "training.dataset",
    "seed": "data.seed",
    "seq_len": "training.seq_len",
    "ranks": "The number of data-parallel ranks, which only token shards let change,",
}
"""What decides the order: the key that is saved, and the name that a user knows it by."""
NEW_STAGE = (
    "Restore it, or to start on new data from this checkpoint, run with "
    "--checkpoint.exclude_from_loading dataloader."
)
JOINING = (
    "To add a source as the others go on, list it last in data.train, with a weight in data.weights_from. Entries that "
    "had no weights were one source, and must then be named by one folder or glob."
)


class OtherContent(UsageError):
    """The files of `data.train` hold something else than the checkpoint was reading."""


class Stretch(NamedTuple):
    """Neighbouring steps of one phase and one mix, with how many sequences have been dealt out in them."""

    first_step: int
    superposition: bool
    weights: tuple[int, ...]
    sequences: int = 0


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
    stretches: tuple[Stretch, ...] = ()
    """All that has been read, in order. In each stretch, a source goes on from where the earlier ones left it."""

    def counting(self, sequences: int) -> "LoaderState":
        """The state once so many more sequences have been read in the last stretch."""
        *earlier, last = self.stretches
        return replace(
            self,
            superposition_rows=self.superposition_rows + (sequences if last.superposition else 0),
            next_token_rows=self.next_token_rows + (0 if last.superposition else sequences),
            stretches=(*earlier, last._replace(sequences=last.sequences + sequences)),
        )

    def taken(self, source: int, *, superposition: bool) -> int:
        """How many sequences of one phase have come from the source with this number."""
        return sum(
            Mix(stretch.weights).count(source, stretch.sequences)
            for stretch in self.stretches
            if stretch.superposition == superposition and source < len(stretch.weights)
        )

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
        shared["stretches"] = tuple(
            Stretch(step, superposition, tuple(weights), sequences)
            for step, superposition, weights, sequences in shared.get("stretches", ())
        )
        streams = lookup(f"streams_{rank}")
        return cls(**shared, streams=None if streams is None else pickles.loads(streams))

    def check(self, settings: dict[str, Any]) -> None:
        """Refuse, by name, a setting that differs from the saved one. Sources may be added after the last."""
        for name, saved in self.settings.items():
            now, is_content = settings.get(name, saved), name in ("files", "samples")
            if (now[: len(saved)] if is_content else now) != saved:
                raise (OtherContent if is_content else UsageError)(
                    f"{SETTINGS[name]} has changed since the checkpoint: {saved} then, {now} now. {NEW_STAGE}"
                    + (f" {JOINING}" if is_content else "")
                )
