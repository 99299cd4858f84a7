"""What a train spec cannot carry: stopping on request or before a bad update, and the checkpoint guarantees."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.tensor import DTensor
from torchtitan import train
from torchtitan.tools.logging import init_logger, logger

from torchtitan_tst.errors import UsageError
from torchtitan_tst.stop import FILE, StopRequest, stop_file_exists
from torchtitan_tst.titan import checks
from torchtitan_tst.titan.checkpoints import Checkpointer, Rollback
from torchtitan_tst.titan.config import Config, load_config
from torchtitan_tst.titan.experts import before_other_hooks
from torchtitan_tst.titan.model import mix_in
from torchtitan_tst.titan.registry import extended_spec
from torchtitan_tst.titan.spec import exit_with


class Trainer(train.Trainer):
    checkpointer: Checkpointer

    def __init__(self, config: Config, stop: StopRequest) -> None:
        builder, rollback = extended_spec(config).builder, Rollback(config)
        if config.comm.mode == "default":
            checks.parallel_dims(config, int(os.environ["WORLD_SIZE"]))
        super().__init__(config)
        self.run, self.stop = builder.run, stop
        self.losses = torch.zeros((), device=self.device)
        mix_in(self.checkpointer, Checkpointer).switch_step = self.run.schedule.switch_step
        rollback.set_later_checkpoints_aside()
        before_other_hooks(self.optimizers, self._agree_before_update)
        if not config.checkpoint.enable:
            logger.warning("checkpoint.enable is false: this run will save nothing, even when it is stopped.")

    def forward_backward_step(self, **batch: Any) -> Tensor:
        loss = super().forward_backward_step(**batch)
        self.losses += loss.detach().sum()
        return loss

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        self.losses.zero_()
        super().train_step(data_iterator)
        if not self.job_config.validation.enable:
            return
        if self.validator.should_validate(self.step):  # before the save, so that a restart cannot lose it
            self.validator.validate(self.model_parts, self.step)
        elif self.step == self.run.start.step + 1:
            self.validator.try_out(self.model_parts)

    def should_continue_training(self) -> bool:
        if self.step == self.run.start.step:
            self._agree(torch.zeros((), device=self.device))
        return super().should_continue_training() and not self.checkpointer.stopping

    def _agree_before_update(self) -> None:
        grads = [p.grad for part in self.model_parts for p in part.parameters() if p.grad is not None]
        local = [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads]
        health = self.losses + torch.nn.utils.get_total_norm(local).to(self.device)
        if self.run.start.stem:
            health += self.model_parts[0].stem_tables.tables.grad_norm()
        if not self._agree(health):
            raise UsageError(
                f"The loss or a gradient is not finite at step {self.step}, so the run stopped before the update. "
                "Its checkpoints are intact. Resume with a lower optimizer.lr, or roll back with "
                "checkpoint.load_step and data.skip_steps."
            )

    def _agree(self, health: Tensor) -> bool:
        """One collective tells all ranks whether any was asked to stop. Returns whether all are healthy."""
        asked = self.stop.signalled or (_first_on_host() and stop_file_exists(self.run.folder))
        flags = torch.stack([~health.isfinite(), torch.full_like(health, asked).bool()]).int()
        dist.all_reduce(flags, dist.ReduceOp.MAX)
        broken, self.checkpointer.stopping = map(bool, flags.tolist())
        return not broken

    def train(self) -> None:
        try:
            super().train()
        finally:
            self.checkpointer.wait()
            self.dataloader.rows.close()
        if self.checkpointer.stopping and _first_on_host():
            (self.run.folder / FILE).unlink(missing_ok=True)
            logger.info(f"Stopped on request after step {self.step}. The same command goes on from there.")


def _first_on_host() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def main(args: list[str], stop: StopRequest) -> Config | None:
    """Train. If the run reached its last step, the first rank gets its config back."""
    init_logger()
    if not _first_on_host() and "LOG_RANK" not in os.environ:
        logger.addFilter(lambda record: record.levelno >= logging.ERROR or record.filename == "metrics.py")
    try:
        config = load_config(args)
        if "WORLD_SIZE" not in os.environ and config.comm.mode == "default":
            raise UsageError("Start this module with torchrun, or use `tst train`.")
        with closing(Trainer(config, stop)) as trainer:
            if not config.checkpoint.create_seed_checkpoint:
                trainer.train()
            else:
                trainer.checkpointer.save(curr_step=0, last_step=True)
    except UsageError as error:
        exit_with(error)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        exit_with(UsageError(f"A checkpoint could not be saved or loaded: {cause}\nEarlier ones are intact."))
    finished = dist.get_rank() == 0 and trainer.step >= config.training.steps
    dist.destroy_process_group()
    return config if finished else None
