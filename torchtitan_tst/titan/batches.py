"""The train spec's loader: rows of tokens, folded by the schedule into TorchTitan's batches."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torchtitan.components.dataloader import BaseDataLoader

from torchtitan_tst.errors import UsageError
from torchtitan_tst.superposition.bags import Sides, fold, stand_ins
from torchtitan_tst.superposition.loss import IGNORE_INDEX
from torchtitan_tst.titan import record
from torchtitan_tst.titan.rows import Rows
from torchtitan_tst.titan.run import Run

Batch = tuple[dict[str, Tensor], Tensor]


def to_batch(rows: Tensor, bag_size: int, sides: Sides, separator: int | None) -> Batch:
    """Masks, context parallelism and pipelines expect one id a position, so bags go as an extra input."""
    bags, targets = fold(rows, bag_size, sides)
    inputs = {"input": stand_ins(bags, separator)}
    if bags.shape[-1] > 1:
        inputs["bags"] = bags.contiguous()
    return inputs, targets.contiguous()


class Batches(BaseDataLoader):
    def __init__(self, run: Run, rows: Rows) -> None:
        self.run, self.rows = run, rows
        self.step = run.start.step  # the last whose batches were handed out
        self.at_start: list[Callable[[], None]] = []
        self.at_switch: list[Callable[[], None]] = []
        self.at_batch: list[Callable[[Tensor], None]] = []

    def __iter__(self) -> Iterator[Batch]:
        run, schedule, rows = self.run, self.run.schedule, iter(self.rows)
        for callback in self.at_start:
            callback()
        run.started_at = time.perf_counter()
        while True:
            # The trainer asks for a step's batches only once the step before is over, and saved.
            if self.step == schedule.switch_step > 0:
                for callback in self.at_switch:
                    callback()
            self.step += 1
            for _ in range(run.microbatches):
                if (batch := next(rows, None)) is None:
                    return
                if isinstance(batch, Tensor):
                    batch = to_batch(batch, schedule.bag_size_at(self.step), schedule.sides, run.separator)
                elif run.dims.pp_enabled and (batch[1] == IGNORE_INDEX).any():
                    raise UsageError("A pipeline cannot scale gradients for masked labels. Use FSDP or TP.")
                for listener in self.at_batch:
                    listener(batch[0].get("bags", batch[0]["input"]))
                yield batch

    def state_dict(self) -> dict[str, Any]:
        if self.run.started_at is None:
            return {}  # asked what to load. All was read up front, and a stock checkpoint has none of it.
        return {**self.rows.state_dict(), record.KEY: self.run.after(self.step).to_json()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
