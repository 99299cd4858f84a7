"""Serve rows from tables that stay in host memory or on disk, through a cache on the device."""

import threading
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan_tst.devices import to_device
from torchtitan_tst.stem.prefetch import Prefetcher, wait_for
from torchtitan_tst.stem.serving.cache import POLICIES, Policy

INLINE_ROWS = 64  # on a CPU, fewer missing rows than this are not worth waking a thread for


class ServedTables(nn.Module):
    """From token ids to a function that gives each layer's rows, for inference.

    A call reads each distinct row once. Missing rows start on their way at once, layer by layer, and a layer
    waits only for its own. A slot of the cache holds one token's rows of all layers.
    """

    def __init__(
        self,
        tables: Mapping[int, Callable[[Tensor], Tensor]],
        row_of_token: Tensor | None,
        rows: int,
        device: torch.device,
        cache_bytes: int,
        policy: Policy = "lfu",
    ) -> None:
        """`tables` look up rows on the host. They are not submodules, so `.to()` leaves them there."""
        super().__init__()
        self.tables, self.places = dict(tables), {layer: place for place, layer in enumerate(tables)}
        self.row_of_token = None if row_of_token is None else row_of_token.tolist()
        sample = next(iter(tables.values()))(torch.tensor([0]))
        capacity = min(rows, cache_bytes // (sample.nbytes * len(tables)))
        self.cache = torch.empty(len(tables), capacity, sample.shape[1], dtype=sample.dtype, device=device)
        self.policy, self.lock = POLICIES[policy](capacity), threading.Lock()
        self.prefetcher = Prefetcher(device)
        self.hits = self.misses = 0

    @property
    def hit_rate(self) -> float:
        """The share of each call's distinct rows that the cache held."""
        return self.hits / max(1, self.hits + self.misses)

    @torch.inference_mode(False)  # the worker thread could not write to an inference tensor
    def forward(self, ids: Tensor) -> Callable[[int], Tensor]:
        """Start fetching the rows of `ids`. The function returned takes a layer's number and waits for its rows."""
        wanted = ids.flatten().tolist()
        if self.row_of_token is not None:
            wanted = [self.row_of_token[token] for token in wanted]
        with self.lock:
            slots = {row: self.policy.find(row) for row in dict.fromkeys(wanted)}
            held = {row: slot for row, slot in slots.items() if slot is not None}
            missing = [row for row in slots if row not in held]
            self.hits, self.misses = self.hits + len(held), self.misses + len(missing)
            # Missing rows read slot 0 and are overwritten, which saves a second buffer.
            rows = self._gather([*held.values()] + [0] * len(missing))
        arrivals = self._fetch(missing, rows[:, len(held) :]) if missing else {}
        position = {row: place for place, row in enumerate([*held, *missing])}
        index = self._index([position[row] for row in wanted]).view(ids.shape)

        def rows_of(layer: int) -> Tensor:
            if layer in arrivals:
                arrivals.pop(layer)()
                if not arrivals:  # only now, so that an interrupted call leaves no slot half filled
                    self._admit(missing, rows[:, len(held) :])
            return nn.functional.embedding(index, rows[self.places[layer]])

        return rows_of

    def _gather(self, slots: list[int]) -> Tensor:
        if not self.policy.capacity:
            return self.cache.new_empty(len(self.cache), len(slots), self.cache.shape[2])
        return self.cache.index_select(1, self._index(slots))

    def _fetch(self, missing: list[int], out: Tensor) -> dict[int, Callable[[], object]]:
        """For each layer, what to call before its part of `out: (layers, missing, ffn)` is read."""
        index = torch.tensor(missing)
        if out.is_cpu and len(missing) < INLINE_ROWS:
            out.copy_(torch.stack([table(index) for table in self.tables.values()]))
            return {next(iter(self.tables)): lambda: None}

        def start(layer: int) -> Callable[[], None]:
            copy = self.prefetcher.start(lambda: self.tables[layer](index), out[self.places[layer]])
            return lambda: wait_for(copy)

        return {layer: start(layer) for layer in self.tables}

    def _admit(self, missing: list[int], rows: Tensor) -> None:
        with self.lock:
            # By slot, since a later row may take the slot that an earlier one has just got.
            taken = {
                slot: place
                for place, row in enumerate(missing)
                if row not in self.policy.slots and (slot := self.policy.admit(row)) is not None
            }
            if taken:
                chosen = rows if len(missing) == 1 else rows.index_select(1, self._index([*taken.values()]))
                self.cache.index_copy_(1, self._index([*taken]), chosen)

    def _index(self, values: list[int]) -> Tensor:
        return to_device(np.array(values, np.int64), self.cache.device)
