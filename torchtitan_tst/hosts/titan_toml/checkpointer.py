"""TorchTitan's checkpointer, made to follow the run's lifecycle."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torchtitan.components import checkpoint as stock
from torchtitan.components.checkpoint import LR_SCHEDULER, MODEL, AsyncMode, CheckpointManager
from torchtitan.components.lr_scheduler import LRSchedulersContainer

from torchtitan_tst.errors import UsageError
from torchtitan_tst.optim.resume import keeping_settings
from torchtitan_tst.runs.checkpoint import GuardedSave, SavedState
from torchtitan_tst.runs.lifecycle import Lifecycle
from torchtitan_tst.torch_internals import mix_in


class Checkpointer(CheckpointManager):
    """A mixin, since TorchTitan's trainer builds its checkpointer itself."""

    folder: str
    lifecycle: Lifecycle
    lost_in_stock: str | None  # the part of the model that stock TorchTitan would drop without a word

    def load(self, step: int = -1) -> bool:
        """Load what the run's plan chose, whatever `step` and the folder's other contents suggest."""
        if not self.enable:
            return False
        origin, folder = self.lifecycle.origin, self.folder
        self.exclude_from_loading = list(origin.not_loaded) if origin else []
        if not origin or origin.foreign:
            self.folder = ""  # TorchTitan skips the initial weights if the folder exists, even an empty one
        mix_in(self.states[LR_SCHEDULER], _ForAnyGroups)
        with keeping_settings(list(self.states[LR_SCHEDULER])):
            loaded = super().load(origin.step if origin else -1)
        self.folder = folder
        return loaded

    def dcp_load(
        self, state_dict: dict[str, Any], checkpoint_id: str, from_hf: bool, from_quantized: bool
    ) -> None:
        """With checksums, and without running the checkpoint's pickles."""
        if not from_hf:
            SavedState(Path(checkpoint_id)).load(state_dict)
            return self.states[MODEL].load_state_dict(state_dict)
        try:
            super().dcp_load(state_dict, checkpoint_id, from_hf, from_quantized)
        except dcp.CheckpointException as error:
            raise UsageError(
                f"Cannot load {checkpoint_id}: {next(iter(error.failures.values()))[0]}"
            ) from error

    def save(self, curr_step: int, last_step: bool = False) -> None:
        """A run that is stopping saves at once, and not in the background."""
        if self.lifecycle.stopping and self.enable:
            # The signal that stops the run may have killed the process that saves in the background.
            with suppress(Exception, dcp.CheckpointException):
                self._async_wait()
            self.save_future, self.async_mode = None, AsyncMode.DISABLED
        super().save(curr_step, last_step)

    def dcp_save(
        self, state_dict: dict[str, Any], checkpoint_id: str, async_mode: AsyncMode, **how: Any
    ) -> Any:
        """Every save passes through here."""
        self.lifecycle.begin_save(Path(checkpoint_id))
        if async_mode == AsyncMode.ASYNC_WITH_PINNED_MEM:
            torch.accelerator.synchronize()  # the copy has a CUDA stream of its own, which waits for nothing
        with _guarding(self.lost_in_stock):
            return super().dcp_save(state_dict, checkpoint_id, async_mode, **how)

    def wait(self) -> None:
        """Until the last save has ended."""
        if self.enable:
            self._async_wait()

    def _should_save(self, curr_step: int, last_step: bool = False) -> bool:
        return super()._should_save(curr_step, last_step or self.lifecycle.must_save(curr_step))

    def _purge_stale_checkpoints(self) -> None:
        for path in self.lifecycle.end_saves(self.keep_latest_k):
            self.purge_queue.put(str(path))


class _ForAnyGroups(LRSchedulersContainer):
    """A mixin. One scheduler's state is loaded into all, and torch fails if it had more parameter groups than they."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "lr_lambdas" in state_dict:
            fewest = min(len(scheduler.optimizer.param_groups) for scheduler in self)
            state_dict = state_dict | {"lr_lambdas": state_dict["lr_lambdas"][:fewest]}
        super().load_state_dict(state_dict)


@contextmanager
def _guarding(what: str | None) -> Iterator[None]:
    """TorchTitan's three ways to save take no planner, so they get a `dcp` whose functions have one."""
    if what:
        planner = GuardedSave(what)
        stock.dcp = SimpleNamespace(
            save=partial(dcp.save, planner=planner), async_save=partial(dcp.async_save, planner=planner)
        )
    try:
        yield
    finally:
        stock.dcp = dcp
