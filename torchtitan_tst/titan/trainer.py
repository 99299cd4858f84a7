"""What a train spec cannot carry: stopping on request or at a bad gradient, and the checkpoint guarantees."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException
from torchtitan import train
from torchtitan.distributed import utils as dist_utils
from torchtitan.tools.logging import init_logger, logger

from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.stop import FILE, StopRequest, stop_file_exists
from torchtitan_tst.titan import checks
from torchtitan_tst.titan.checkpoints import Checkpointer, Rollback
from torchtitan_tst.titan.config import Config, load_config
from torchtitan_tst.titan.model import mix_in
from torchtitan_tst.titan.registry import extended_spec


class Trainer(train.Trainer):
    checkpointer: Checkpointer
    grad_norm: Tensor

    def __init__(self, config: Config, stop: StopRequest) -> None:
        builder, rollback = extended_spec(config).builder, Rollback(config)
        if config.comm.mode == "default":
            checks.parallel_dims(config, int(os.environ["WORLD_SIZE"]))
        super().__init__(config)
        self.run, self.stop = builder.run, stop
        self.losses = torch.zeros((), device=self.device)
        mix_in(self.checkpointer, Checkpointer).switch_step = self.run.schedule.switch_step
        rollback.set_later_checkpoints_aside()
        self.optimizers.register_step_post_hook(lambda *args: self._check_step())
        if not config.checkpoint.enable:
            logger.warning("checkpoint.enable is false: this run will save nothing, even when it is stopped.")

    def forward_backward_step(self, **batch: Any) -> Tensor:
        loss = super().forward_backward_step(**batch)
        self.losses += loss.detach().sum()
        return loss

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        self.losses.zero_()
        with self._keeping_the_clipping_norm():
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

    def _check_step(self) -> None:
        """This is the step's one wait for the device, so it comes after the update has been launched.

        An update from a bad gradient is never saved: the error ends the run first.
        """
        health = self.losses + self.grad_norm.to(self.device)
        if self.run.start.stem:
            health += self.model_parts[0].stem_tables.tables.last_norm
        if not self._agree(health):
            raise UsageError(
                f"The loss or a gradient is not finite at step {self.step}, so the run stopped without saving it. "
                "Its checkpoints are intact. Resume with a lower optimizer.lr, or roll back with "
                "checkpoint.load_step and data.skip_steps."
            )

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
