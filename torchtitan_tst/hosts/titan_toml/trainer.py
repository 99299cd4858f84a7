"""What a train spec cannot carry: the switch, stops, the health check and the checkpoint guarantees.

Both entry points run TorchTitan's own trainer. It hands itself to its checkpointer, which is where we meet it, and
give both of them our mixins.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException
from torchtitan.components.checkpoint import DATALOADER, TRAIN_STATE, CheckpointManager
from torchtitan.distributed import utils as dist_utils
from torchtitan.tools.logging import logger

from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.hosts.titan_toml.checkpointer import Checkpointer
from torchtitan_tst.hosts.titan_toml.data.batches import Batches
from torchtitan_tst.hosts.titan_toml.fixes.hugging_face import lost_in_stock
from torchtitan_tst.runs import stop
from torchtitan_tst.runs.lifecycle import NO_SPACE
from torchtitan_tst.torch_internals import mix_in

if TYPE_CHECKING:
    from torchtitan.train import Trainer as StockTrainer
else:
    # Under `-m torchtitan.train`, importing the trainer would make a second class. Its base is enough.
    from torch.distributed.checkpoint.stateful import Stateful as StockTrainer

_stock_init = CheckpointManager.__init__


def install() -> None:
    """A trainer whose loader is not ours is left alone."""

    def meet_the_trainer(checkpointer: Any, *args: Any, **kwargs: Any) -> None:
        _stock_init(checkpointer, *args, **kwargs)
        if isinstance(batches := checkpointer.states[DATALOADER], Batches):
            mix_in(checkpointer, Checkpointer)
            mix_in(checkpointer.states[TRAIN_STATE], Trainer).join(batches, checkpointer)

    CheckpointManager.__init__ = meet_the_trainer


class Trainer(StockTrainer):
    """A mixin for TorchTitan's trainer, or for a user's subclass of it."""

    checkpointer: Checkpointer

    def join(self, batches: Batches, checkpointer: Checkpointer) -> None:
        """Stands in for `__init__`, which is already under way."""
        self.run, self.lifecycle = batches.run, batches.lifecycle
        self.losses, self.grad_norm = torch.zeros(2, device=self.device)
        checkpointer.lifecycle = self.lifecycle
        checkpointer.lost_in_stock = lost_in_stock(self.run)
        # Under `async_with_pinned_mem`, TorchTitan waits for a save's copy only before the next update.
        self.lifecycle.at_switch.insert(0, checkpointer.maybe_wait_for_staging)
        self.lifecycle.move_switch = batches.move_switch
        self.optimizers.register_step_post_hook(lambda *args: self._check_step())
        if not self.lifecycle.read_only:  # such a launch has nothing to save, so a signal may end it at once
            stop.listen()
        if not checkpointer.enable:
            logger.warning("checkpoint.enable is false: this run will save nothing, even when it is stopped.")

    def forward_backward_step(self, **batch: Any) -> Tensor:
        """Also keeps the loss for the health check."""
        loss = super().forward_backward_step(**batch)
        self.losses += loss.detach().sum()
        return loss

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        """Validates before the step's save, so that a restart cannot lose the result."""
        self.run.started_at = self.run.started_at or time.perf_counter()
        self.run.step, self.gradient_accumulation_steps = self.step, self.run.microbatches(self.step)
        self.lifecycle.before_step(self.step)
        self.losses.zero_()
        with self._keeping_the_clipping_norm():
            super().train_step(data_iterator)
        if not self.run.config.validation.enable:
            return
        if self.validator.should_validate(self.step):
            self.validator.validate(self.model_parts, self.step)
        elif self.step == self.run.start.step + 1:
            self.validator.try_out(self.model_parts)

    def should_continue_training(self) -> bool:
        """A request that came during start-up stops the run before its first step."""
        if self.step == self.run.start.step:
            self.lifecycle.after_step(self.step, torch.zeros((), device=self.device))
        return super().should_continue_training() and not self.lifecycle.stopping

    def train(self) -> None:
        """A failure that we can explain ends the process with one line."""
        try:
            try:
                super().train()
            finally:
                self.checkpointer.wait()
                self.dataloader.sequences.close()
                self.metrics_processor.close_bar()
            self.lifecycle.close(self.step)
        except UsageError as error:
            self._fail(error)
        except CheckpointException as error:
            self._fail(self.lifecycle.could_not_write(next(iter(error.failures.values()))[0]))
        except OSError as error:
            if error.errno not in NO_SPACE:
                raise
            self._fail(self.lifecycle.could_not_write(error))

    def _fail(self, error: UsageError) -> None:
        self.lifecycle.note_failure(error)
        self.close()
        exit_with(error)

    def _check_step(self) -> None:
        health = self.losses + self.grad_norm.to(self.device)
        if self.run.start.stem:
            health += self.model_parts[0].stem_tables.tables.last_norm
        self.lifecycle.after_step(self.step, health, self._has_next_step)

    def _has_next_step(self, seconds: float) -> bool:
        """The wait counts as time spent loading data."""
        start, has_it = time.perf_counter(), self.dataloader.has_next_step(seconds)
        self.metrics_processor.data_loading_times[-1] += time.perf_counter() - start
        return has_it

    @contextmanager
    def _keeping_the_clipping_norm(self) -> Iterator[None]:
        """TorchTitan keeps the gradient's norm in a local variable, and computing it again would cost a pass."""
        clip = dist_utils.clip_grad_norm_

        def clip_and_keep(*args: Any, **kwargs: Any) -> Tensor:
            self.grad_norm = clip(*args, **kwargs)
            return self.grad_norm

        dist_utils.clip_grad_norm_ = clip_and_keep
        try:
            yield
        finally:
            dist_utils.clip_grad_norm_ = clip
