"""What happens between the last superposition step and the first next-token step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.tools.logging import logger

from torchtitan_tst.hosts.titan_toml.run import Run

_callbacks: list[Callable[..., object]] = []


def on_switch[Callback: Callable[[int, list[nn.Module], OptimizersContainer], object]](
    callback: Callback,
) -> Callback:
    """Call `callback(step, model_parts, optimizers)` at the switch, on every rank. Usable as a decorator.

    `step` is the last superposition step. Its checkpoint is saved first, so a run resumed from that one calls
    the callback, and a run resumed from a later one does not.
    """
    _callbacks.append(callback)
    return callback


def switch(run: Run, model_parts: list[nn.Module], optimizers: OptimizersContainer) -> None:
    """Log the switch, initialize the embedding and head again if `redraw` is set, and run the callbacks."""
    step = run.schedule.switch_step
    logger.info(f"Superposition ended with step {step}. Next-token training starts.")
    if run.config.superposition.redraw:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
            # Not the running generator, whose state no checkpoint holds.
            torch.manual_seed((run.config.debug.seed or 0) + run.config.data.seed + 2**32 + step)
            for model in model_parts:
                _redraw(model, optimizers)
    for callback in _callbacks:
        callback(step, model_parts, optimizers)


@torch.no_grad()
def _redraw(model: Any, optimizers: OptimizersContainer) -> None:
    """Initialize the embedding and the head as the model itself does, with all else out of its sight."""
    layers, norm = model.layers, model.norm
    model.layers, model.norm = nn.ModuleDict(), None
    model.init_weights()
    model.layers, model.norm = layers, norm
    for end in (model.tok_embeddings, model.output):
        for optimizer in optimizers:
            for state in optimizer.state.get(getattr(end, "weight", None), {}).values():
                state.zero_()
