"""Step the tables with TorchTitan's optimizers, and save their state with theirs."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torchtitan.components.optimizer import OptimizersContainer

from torchtitan_tst import pickles
from torchtitan_tst.hosts.titan_toml.model.stem import TableModule
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.runs.saved_tables import CLOCKS, catch_up_, state_key
from torchtitan_tst.torch_internals import mix_in


class _WithTables(OptimizersContainer):
    """A mixin. The tables are not an optimizer of their own: a resume would reset its learning rate."""

    table_module: TableModule

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **_table_state(self.table_module)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        store = self.table_module.tables.store
        betas, eps = store.idle.betas, store.idle.eps
        store.load_clock_state(pickles.load_saved_value(state_dict[CLOCKS]))
        store.change_adamw(betas, eps)


def _table_state(module: TableModule) -> dict[str, Any]:
    store = module.tables.store
    torch.save(store.clock_state(), packed := io.BytesIO())  # as bytes, since its size grows with the step
    moments = {
        state_key(layer, name): moment if store.is_rowwise else module.whole(moment)
        for layer, table in store.tables.items()
        for name, moment in zip(table._fields[1:], table[1:], strict=True)
    }
    return {**moments, CLOCKS: packed.getvalue()}


def attach(optimizers: OptimizersContainer, module: TableModule, run: Run) -> Callable[[], dict[str, float]]:
    """Have each optimizer step update the tables too. Returns the source of their metrics."""
    mix_in(optimizers, _WithTables).table_module = module
    config, section, tables = run.config, run.config.stem, module.tables
    decay = config.optimizer.weight_decay if section.weight_decay is None else section.weight_decay
    steps_left = config.training.steps - run.start.step
    norm = torch.zeros(())

    def step(*args: Any) -> None:
        nonlocal steps_left, norm
        tables.step(
            _scheduled_lr(optimizers, config.optimizer.lr) * section.lr_scale, decay, config.training.max_norm
        )
        # TorchTitan waits for the device before it logs, so this copy needs no wait of its own.
        norm = tables.last_norm.to("cpu", non_blocking=True)
        steps_left -= 1
        if not steps_left and config.checkpoint.last_save_model_only:
            tables.store.settle()

    optimizers.register_step_post_hook(step)
    if run.origin and not run.restores("optimizer"):
        module.after_load = partial(_catch_up, module, run.origin.saved)
    return lambda: {"table_grad_norm": norm.item()}


def _scheduled_lr(optimizers: OptimizersContainer, peak: float) -> float:
    """`peak` times the present factor of the schedule. All groups share that factor, but a frozen one hides it."""
    group = max(next(iter(optimizers)).param_groups, key=lambda group: group["initial_lr"])
    return group["lr"] * (peak / (group["initial_lr"] or 1))


def _catch_up(module: TableModule, saved: SavedState) -> None:
    """Bring loaded rows up to date, for a run whose optimizer starts afresh."""
    for layer, table in module.tables.store.tables.items():
        catch_up_(saved, layer, slice(module.columns.start, module.columns.stop), table.weight)
