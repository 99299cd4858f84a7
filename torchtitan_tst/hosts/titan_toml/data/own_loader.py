"""A train spec's own loader, passed through for next-token training."""

import pickle
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import torch
from torchtitan.components.dataloader import BaseDataLoader, ParallelAwareDataloader

from torchtitan_tst import pickles
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.loading.skips import Skips
from torchtitan_tst.data.loading.state import KEY, NEW_STAGE, LoaderState
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.errors import UsageError

PICKLE_HEADERS = tuple(pickle.PROTO + bytes([protocol]) for protocol in range(pickle.HIGHEST_PROTOCOL + 1))
Batch = tuple[dict[str, torch.Tensor], torch.Tensor]


class OwnSequences:
    """Yields a batch as sequences if nothing is lost by that, and otherwise as it came: `(inputs, labels)`."""

    def __init__(
        self,
        loader: BaseDataLoader,
        plan: ReadPlan,
        skips: Skips,
        pins: Pins,
        *,
        batch_size: int,
        rank: int,
        ranks: int,
    ) -> None:
        self._loader, self._plan, self._skips, self._pins = loader, plan, skips, pins
        self._at_once, self._rank = batch_size * ranks, rank
        self._settings = {"kind": "the train spec's loader", "ranks": ranks}
        self._first_step = 0

    def start_at(self, step: int, lookup: Callable[[str], Any] | None) -> None:
        """Continue after `step`, from the checkpoint entries that `lookup` gives. With None, start afresh."""
        self._first_step = step
        if lookup is None:
            return
        if lookup(KEY) is not None:
            saved = LoaderState.restore(lookup, self._rank)
        else:
            saved = LoaderState(streams={key: lookup(key) for key in self._loader.state_dict()})
            if None in saved.streams.values():
                raise UsageError(
                    f"The loader or the number of ranks has changed since the checkpoint. {NEW_STAGE}"
                )
        saved.check(self._settings)
        self._skips.check_resume(step, saved.skips)
        stock = isinstance(self._loader, ParallelAwareDataloader)
        self._loader.load_state_dict(
            {key: _harmless(key, value, stock) for key, value in saved.streams.items()}
        )

    def __iter__(self) -> Iterator[torch.Tensor | Batch]:
        batches = iter(self._loader)
        for done in count(self._first_step):
            microbatches = self._plan.batch_sizes.at(done + 1) // self._at_once
            dropped = self._skips.between(done, done + 1) * microbatches
            kept = 0
            for batch in islice(batches, dropped, dropped + microbatches):
                kept += 1
                yield _as_sequences(batch)
            if kept < microbatches:
                return

    def has_next_step(self, seconds: float) -> bool:
        """Always True: the wrapped loader is asked only when a step needs its batches."""
        return True

    def state_dict(self) -> dict[str, Any]:
        """The wrapped loader's state and the settings to check on resume, as flat checkpoint entries."""
        state = LoaderState(
            self._settings, self._skips.ranges, streams=self._loader.state_dict(), pins=self._pins
        )
        return state.flatten(self._rank)

    def describe(self) -> list[str]:
        """One line for the log."""
        return ["The data comes from the train spec's own loader"]

    def warnings(self) -> list[str]:
        """None, since nothing is known of the wrapped loader's data."""
        return []

    def close(self) -> None:
        """Close the wrapped loader, if it has a `close` method."""
        if close := getattr(self._loader, "close", None):
            close()


def _harmless(key: str, value: Any, stock: bool) -> Any:
    """A loader gets only pickles that we made. A `stock` one unpickles a rank's entry, whatever it begins with."""
    unpickled = stock and key.startswith("dp_rank_")
    if isinstance(value, bytes | bytearray) and (unpickled or value.startswith(PICKLE_HEADERS)):
        return pickle.dumps(pickles.loads(bytes(value)))
    return value


def _as_sequences(batch: Batch) -> torch.Tensor | Batch:
    inputs, labels = batch
    tokens = inputs.get("input")
    if (
        len(inputs) == 1
        and tokens is not None
        and labels.ndim == 2
        and torch.equal(tokens[:, 1:], labels[:, :-1])
    ):
        return torch.cat([tokens, labels[:, -1:]], dim=1).long()
    return batch
