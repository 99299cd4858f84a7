"""This rank's columns of every table, with their optimizer's state. Rows are brought up to date only when read."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchtitan_tst.devices import to_device
from torchtitan_tst.errors import refuse_newer_format
from torchtitan_tst.stem import adamw, rowwise
from torchtitan_tst.stem.idle import FIRST_MOMENT, SECOND_MOMENT, IdleSteps

VERSION = 1
BYTES_PER_ELEMENT = {"adamw": 12, "rowwise": 4}  # the weight, and under AdamW two moments
DRAW_COLUMNS = 32
SETTLE_ELEMENTS = 1 << 24

Table = adamw.Table | rowwise.Table


class Store:
    """The tables by layer, and the step at which each row was last updated. `vocab` counts any bigram rows too."""

    def __init__(self, tables: dict[int, Table], betas: tuple[float, float], eps: float) -> None:
        self._tables, self.layers = tables, list(tables)
        first = next(iter(tables.values()))
        self.is_rowwise = isinstance(first, rowwise.Table)
        self.optimizer: Any = rowwise if self.is_rowwise else adamw  # the module that reads and updates rows
        self.idle = IdleSteps((0.0, betas[1]) if self.is_rowwise else betas, eps)
        (self.vocab, self.columns), self.device = first.weight.shape, first.weight.device
        self.clocks = np.zeros(self.vocab, np.int64)  # the step of each row's last update
        self.revision = 0  # counts the changes to the clocks, each of which outdates `coefficients`
        self._owed: dict[int, Callable[[], None]] = {}
        self._failure: BaseException | None = None
        self._lock = threading.Lock()

    @property
    def tables(self) -> dict[int, Table]:
        """Every layer's weights and moments, with all updates applied."""
        self.apply_updates()
        return self._tables

    def table(self, layer: int) -> Table:
        """One of `tables`, without waiting for the others' updates."""
        with self._lock:
            if self._failure:
                raise RuntimeError("A table's update failed part of the way.") from self._failure
            if update := self._owed.pop(layer, None):
                try:
                    update()
                except BaseException as error:  # whoever asks next must hear of it, on whichever thread
                    self._failure = error
                    raise
        return self._tables[layer]

    def apply_updates(self) -> None:
        """Finish the updates that `update` has put off. Call it before using a table that you kept."""
        for layer in self.layers:
            self.table(layer)

    def update(self, layer: int, how: Callable[[Table], None]) -> None:
        """Put off a change to a table until it is next asked for, by whichever thread."""
        table = self.table(layer)
        self._owed[layer] = lambda: how(table)

    def advance(self, touched: np.ndarray, lr: float, weight_decay: float) -> None:
        """Count a step that updates these rows, and leaves all others idle."""
        self.idle.advance(lr, weight_decay)
        self.clocks[touched] = self.idle.step
        self.revision += 1

    @classmethod
    def zeros(
        cls,
        layers: Sequence[int],
        vocab: int,
        columns: int,
        device: torch.device,
        betas: tuple[float, float],
        eps: float,
        optimizer: Literal["adamw", "rowwise"] = "adamw",
    ) -> "Store":
        """A store of empty tables, each `(vocab, columns)`, for `draw` or a checkpoint to fill."""
        kind, widths = (
            (rowwise.Table, [columns, 1]) if optimizer == "rowwise" else (adamw.Table, [columns] * 3)
        )
        return cls({layer: kind(*(_zeros(vocab, n, device) for n in widths)) for layer in layers}, betas, eps)

    def draw(
        self, width: int, columns: range, scale: float, seed: int, device: torch.device, bigram_rows: int = 0
    ) -> None:
        """Xavier-normal values for these columns of a `width`-wide table, the same however it is split.

        The last `bigram_rows` stay zero, so that a pair of tokens adds nothing until it has been trained on.
        """
        tokens = self.vocab - bigram_rows
        std = scale * math.sqrt(2 / (tokens + width))
        generator = torch.Generator(device)
        for layer, table in self.tables.items():
            for block in range(columns.start // DRAW_COLUMNS, -(-columns.stop // DRAW_COLUMNS) if std else 0):
                generator.manual_seed(int(np.random.SeedSequence([seed, layer, block]).generate_state(1)[0]))
                values = torch.randn(tokens, DRAW_COLUMNS, generator=generator, device=device) * std
                first = block * DRAW_COLUMNS - columns.start
                target = table.weight[:tokens, max(first, 0) : first + DRAW_COLUMNS]
                target.copy_(values[:, max(-first, 0) :][:, : target.shape[1]])

    def coefficients(self, ids: np.ndarray) -> np.ndarray:
        """The numbers by which the optimizer brings these rows up to date."""
        return self.idle.coefficients(self.clocks[ids])

    def _address(self, ids: np.ndarray) -> tuple[Tensor, Tensor]:
        return to_device(ids, self.device), to_device(self.coefficients(ids), self.device)

    def current(self, layer: int, ids: np.ndarray) -> Tensor:
        """A copy of these rows, as a dense optimizer would have left them."""
        rows = torch.empty(len(ids), self.columns, device=self.device)
        self.optimizer.read(self.table(layer), *self._address(ids), rows)
        return rows

    def settle(self) -> None:
        """Bring every row up to date in place, so that the weights can be used without the moments."""
        behind = np.flatnonzero(self.clocks < self.idle.step)
        for ids in np.array_split(behind, 1 + len(behind) * self.columns // SETTLE_ELEMENTS):
            chosen, coefficients = self._address(ids)
            rows = torch.empty(len(ids), self.columns, device=self.device)
            for table in self.tables.values():
                self.optimizer.read(table, chosen, coefficients, rows)
                table.weight[chosen] = rows
                if isinstance(table, rowwise.Table):
                    table.row_exp_avg_sq[chosen] *= coefficients[:, SECOND_MOMENT, None]
                else:
                    table.exp_avg[chosen] *= coefficients[:, FIRST_MOMENT, None]
                    table.exp_avg_sq[chosen] *= coefficients[:, SECOND_MOMENT, None]
        self.clocks[:] = self.idle.step
        self.revision += 1

    def change_adamw(self, betas: tuple[float, float], eps: float) -> None:
        """Use these from the next step on. Idle rows first catch up under the ones that they idled with."""
        if (betas, eps) != (self.idle.betas, self.idle.eps):
            self.settle()
            history, self.idle = self.idle.history, IdleSteps(betas, eps)
            self.idle.restore(history)

    def clock_state(self) -> dict[str, Any]:
        """With the tables and moments, all that a checkpoint needs. Every rank has the same."""
        return {
            "version": VERSION,
            "betas": tuple(self.idle.betas),
            "eps": self.idle.eps,
            "clocks": torch.from_numpy(self.clocks.copy()),
            "history": torch.from_numpy(self.idle.history.copy()),
        }

    def load_clock_state(self, state: dict[str, Any]) -> None:
        """Restore what `clock_state` gave."""
        refuse_newer_format("The tables' saved state", state["version"], VERSION)
        self.idle = IdleSteps(state["betas"], state["eps"])
        self.idle.restore(state["history"].numpy())
        self.clocks = state["clocks"].numpy().copy()
        self.revision += 1


def _zeros(vocab: int, columns: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(vocab, columns, dtype=torch.float32, device=device)
    # NumPy asks Linux for huge pages, which make reading scattered rows faster.
    return torch.from_numpy(np.empty((vocab, columns), np.float32)).zero_()
