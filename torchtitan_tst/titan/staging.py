"""Keep the weights still while `checkpoint.async_mode = "async_with_pinned_mem"` copies them.

In that mode a save returns at once, and a thread copies the state to the host on a CUDA stream of its own.
TorchTitan waits for that copy only before the next optimizer step, which is too late for the switch. And the
copy does not wait for the optimizer step before it, which may still be running on the GPU.
"""

from typing import Any

import torch
from torchtitan.components.checkpoint import DATALOADER, AsyncMode, CheckpointManager

from torchtitan_tst.titan.batches import Batches

_stock_save = CheckpointManager.dcp_save


def install() -> None:
    """Patch the class, since TorchTitan's own entry point never shows a train spec its checkpointer."""
    CheckpointManager.dcp_save = _save


def _save(manager: CheckpointManager, *args: Any, **kwargs: Any) -> Any:
    batches = manager.states.get(DATALOADER)
    if isinstance(batches, Batches) and manager.async_mode == AsyncMode.ASYNC_WITH_PINNED_MEM:
        torch.accelerator.synchronize()
        batches.wait_for_staging = manager.maybe_wait_for_staging
    return _stock_save(manager, *args, **kwargs)
