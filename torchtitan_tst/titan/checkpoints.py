"""TorchTitan's checkpointer, with guarantees about what is kept."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException
from torchtitan.components.checkpoint import AsyncMode, CheckpointManager
from torchtitan.tools.logging import logger

from torchtitan_tst.collectives import barrier
from torchtitan_tst.files import write_whole
from torchtitan_tst.titan.config import Config
from torchtitan_tst.titan.resume import checkpoint_folder, saved_steps

ROLLED_BACK = "rolled-back"


class Checkpointer(CheckpointManager):
    """A mixin, since TorchTitan's trainer builds its checkpointer itself."""

    folder: str
    switch_step = 0
    stopping = False

    def load(self, step: int = -1) -> bool:
        """TorchTitan skips the initial weights if the folder exists, even with no checkpoint in it."""
        if not self.enable:
            return False
        folder = self.folder
        if not saved_steps(Path(folder)):
            self.folder = ""
        loaded = super().load(step)
        self.folder = folder
        return loaded

    def save(self, curr_step: int, last_step: bool = False) -> None:
        if self.stopping and self.enable:
            # The signal that stops the run may have killed the process that saves in the background.
            with suppress(Exception, CheckpointException):
                self._async_wait()
            self.save_future, self.async_mode = None, AsyncMode.DISABLED
        super().save(curr_step, last_step)

    def _should_save(self, curr_step: int, last_step: bool = False) -> bool:
        return super()._should_save(curr_step, last_step or self.stopping or curr_step == self.switch_step)

    def _purge_stale_checkpoints(self) -> None:
        """Count only complete checkpoints, and keep the switch's for branching."""
        if self.keep_latest_k > 0 and dist.get_rank() == 0:
            steps = saved_steps(Path(self.folder))
            for step in list(steps)[: -self.keep_latest_k]:
                if step != self.switch_step:
                    (steps[step] / ".metadata").unlink(
                        missing_ok=True
                    )  # so it never looks whole when it is not
                    self.purge_queue.put(str(steps[step]))

    def wait(self) -> None:
        if self.enable:
            self._async_wait()


class Rollback:
    """`checkpoint.load_step`, made to happen once.

    Left alone, every requeue would roll back again, and without the setting the abandoned checkpoints would
    still count as the latest.
    """

    def __init__(self, config: Config) -> None:
        checkpoint = config.checkpoint
        self.folder, self.step = checkpoint_folder(config), checkpoint.load_step
        self.marker = self.folder / ROLLED_BACK / "last-config.sha256"
        settings = {section: values for section, values in config.to_dict().items() if section != "speed"}
        self.digest = hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest()
        self.due = self.step != -1 and checkpoint.enable and not checkpoint.load_only
        if self.due and self.marker.is_file() and self.marker.read_text() == self.digest:
            logger.info(
                f"This config has already rolled back to step {self.step}, and goes on from the latest."
            )
            checkpoint.load_step, self.due = -1, False

    def set_later_checkpoints_aside(self) -> None:
        if not self.due:
            return
        if dist.get_rank() == 0:
            aside = self.folder / ROLLED_BACK / f"{time.strftime('%Y%m%d-%H%M%S')}-to-{self.step}"
            aside.mkdir(parents=True, exist_ok=True)
            for step, path in saved_steps(self.folder).items():
                if step > self.step:
                    logger.info(f"Moving {path} to {aside}.")
                    path.rename(aside / path.name)
            write_whole(self.marker, self.digest.encode())
        barrier()
