"""The train spec's loader: sequences of tokens, folded by the schedule into TorchTitan's batches."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.tools.logging import logger

from torchtitan_tst.data.loading.loader import SequenceLoader
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.data.sequences import Sequences
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs import record
from torchtitan_tst.runs.lifecycle import Lifecycle
from torchtitan_tst.superposition.bags import Sides, fold, stand_ins
from torchtitan_tst.superposition.loss import IGNORE_INDEX

GIVE_UP_SECONDS = 25 * 60  # longer than `data.retry` keeps trying

Batch = tuple[dict[str, Any], Tensor]


def to_batch(sequences: Tensor, bag_size: int, sides: Sides, separator: int | None) -> Batch:
    """Masks, context parallelism and pipelines expect one id a position, so bags go as an extra input."""
    bags, targets = fold(sequences, bag_size, sides)
    inputs = {"input": stand_ins(bags, separator)}
    if bags.shape[-1] > 1:
        inputs["bags"] = bags.contiguous()
    return inputs, targets.contiguous()


def _tokens(inputs: dict[str, Any]) -> Tensor:
    return inputs.get("bags", inputs["input"])


class Batches(BaseDataLoader):
    """Hands out a step's microbatches. The trainer finds the run and its lifecycle here."""

    def __init__(self, run: Run, sequences: Sequences, lifecycle: Lifecycle) -> None:
        self.run, self.sequences, self.lifecycle = run, sequences, lifecycle
        self.step = run.start.step  # the last whose batches were handed out
        # If set, it gets the ids of each step's microbatches before the step ahead of that one runs.
        self.plan_ahead: Callable[[list[Tensor]], None] | None = None
        self._sequences_state: dict[str, Any] | None = (
            None  # as of `step`, once the sequences have been read past it
        )
        self._waited = 0.0  # seconds, for the next step's data

    def __iter__(self) -> Iterator[Batch]:
        run, sequences = self.run, iter(self.sequences)
        ahead = None
        while True:
            self.step += 1
            batches = self._read(sequences, self.step) if ahead is None else ahead
            ahead = self._sequences_state = None
            if not batches:
                return
            if self.plan_ahead and self.step < run.config.training.steps:
                self._sequences_state = self.sequences.state_dict()
                ahead = self._read(sequences, self.step + 1)
            yield from batches

    def has_next_step(self, seconds: float) -> bool:
        """Whether all that the next step will read comes within `seconds`. If it cannot, the run saves and stops."""
        if self.step + (2 if self.plan_ahead else 1) > self.run.config.training.steps:
            return True
        try:
            has_it = self.sequences.has_next_step(seconds)
            self._note_wait(0 if has_it else self._waited + seconds)
            return has_it
        except UsageError as error:
            self.lifecycle.fail_after_saving(error)
        except Exception as error:  # from a data set's own code, or its connection
            logger.exception("Reading the data failed.")
            self.lifecycle.fail_after_saving(UsageError(f"Reading the data failed: {error!r}."))
        return True

    def move_switch(self, step: int) -> dict[str, Any]:
        """End superposition with this step, the last that may have been read. Returns the settings that say so."""
        changes = self.run.end_superposition(step)
        assert isinstance(self.sequences, SequenceLoader)  # no other loader is allowed under superposition
        self.sequences.follow(self.run.read_plan)
        logger.info(self.run.describe_length())
        return changes

    def _note_wait(self, seconds: float) -> None:
        """A hung file server raises no error, and would otherwise hold all the GPUs without a word."""
        if seconds > GIVE_UP_SECONDS:
            raise UsageError(f"Rank {dist.get_rank()} has had no data for {seconds / 60:.0f} minutes.")
        if seconds // 60 > self._waited // 60:
            logger.error(f"Rank {dist.get_rank()} has been waiting for its data for {seconds:.0f} s.")
        self._waited = seconds

    def _read(self, sequences: Iterator[Any], step: int) -> list[Batch]:
        """A step's microbatches, or none if the data ends before the step does."""
        run, batches = self.run, []
        for number, batch in enumerate(islice(sequences, run.microbatches(step))):
            if isinstance(batch, Tensor):
                batch = to_batch(batch, run.schedule.bag_size_at(step), run.schedule.sides, run.separator)
            elif run.dims.pp_enabled and (batch[1] == IGNORE_INDEX).any():
                raise UsageError("A pipeline cannot scale gradients for masked labels. Use FSDP or TP.")
            # A pipeline cuts its inputs into microbatches of its own.
            inputs = batch[0] if run.dims.pp_enabled else {**batch[0], "microbatch": number}
            batches.append((inputs | run.table_inputs(_tokens(inputs)), batch[1]))
        if len(batches) < run.microbatches(step):
            return []
        if self.plan_ahead:
            self.plan_ahead([inputs.get("table_ids", _tokens(inputs)) for inputs, _ in batches])
        return batches

    def state_dict(self) -> dict[str, Any]:
        """The loader's state and the run's record, as of the last step handed out. Empty before training starts."""
        if self.run.started_at is None:
            return {}  # asked what to load. All was read up front, and a stock checkpoint has none of it.
        sequences = self._sequences_state or self.sequences.state_dict()
        return {**sequences, record.KEY: self.run.after(self.step).to_json()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Do nothing: the loader's state was already read from the checkpoint when the loader was built."""
