"""Serve the rows of one planned step to its microbatches. Nothing here plans, or waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchtitan_tst.devices import large_empty
from torchtitan_tst.stem.exchange import Layout, Route
from torchtitan_tst.stem.feed_forward import Lookup
from torchtitan_tst.stem.gradients import Gradients
from torchtitan_tst.stem.groups import Groups
from torchtitan_tst.stem.plan import StepPlan
from torchtitan_tst.stem.prefetch import Copy, Prefetcher, wait_for
from torchtitan_tst.stem.store import Store
from torchtitan_tst.torch_internals import assert_on_device, vary_first_size


@dataclass(frozen=True)
class Serving:
    """Where tables are kept, and where and how their rows are used. Only host tables have a prefetcher."""

    store: Store
    width: int
    layout: Layout
    device: torch.device
    dtype: torch.dtype
    prefetcher: Prefetcher | None
    rows_per_token: int


class PendingLookup:
    """One layer's rows for one microbatch. Call it to get them."""

    def __init__(self, begin: Callable[[], Callable[[], Lookup]]) -> None:
        self._begin = begin
        self._wait: Callable[[], Lookup] | None = None

    def start(self) -> None:
        """Start the exchange between ranks, a block or two early so that it overlaps with them."""
        self._wait = self._wait or self._begin()

    def __call__(self) -> Lookup:
        """Wait for the rows and return them. This starts the exchange if `start` has not."""
        wait, self._wait = self._wait or self._begin(), None
        return wait()


class Step:
    """The rows that a plan touches, brought up to date. `gradients` is None in evaluation."""

    def __init__(
        self, serving: Serving, plan: StepPlan, address: tuple[Tensor, Tensor], gradients: Gradients | None
    ) -> None:
        """`address` holds the touched ids and their coefficients, on the store's device."""
        self.serving, self.plan, self.gradients = serving, plan, gradients
        store = serving.store
        self.ids, self.coefficients = address

        def buffers(dtype: torch.dtype, device: torch.device) -> dict[int, Tensor]:
            shape = len(plan.touched), store.columns
            return {layer: large_empty(*shape, dtype, device) for layer in store.layers}

        # Idle rows catch up in a copy. Only the update may write to a table: a save may still be reading it.
        self.in_place = plan.whole and store.clocks.min() == store.idle.step
        self.rows = {} if self.in_place else buffers(torch.float32, store.device)
        self.copies: dict[tuple[int, int], Copy] = {}
        if serving.prefetcher is None:
            self.served = {layer: self._read(layer, slice(None)) for layer in store.layers}
            return
        self.served = buffers(serving.dtype, serving.device)
        for number, microbatch in enumerate(plan.microbatches):
            for layer, served in self.served.items():
                read = partial(self._read, layer, microbatch.new_rows)
                self.copies[number, layer] = serving.prefetcher.start(read, served[microbatch.new_rows])

    def _read(self, layer: int, part: slice) -> Tensor:
        table = self.serving.store.table(layer)
        if self.in_place:
            return table.weight[part]
        rows = self.rows[layer][part]
        self.serving.store.optimizer.read(table, self.ids[part], self.coefficients[part], rows)
        return rows

    def fetch(self, ids: Tensor, number: int) -> dict[int, PendingLookup]:
        """The lookups of microbatch `number`, whose ids, or some of them, are `ids: (…, bag)`."""
        serving, microbatch = self.serving, self.plan.microbatches[number]
        route = Route(microbatch.transfers, serving.layout, serving.width)
        slots = microbatch.slot_of_id[ids.reshape(-1, ids.shape[-1])]
        assert_on_device((slots >= 0).all(), "fetch() got ids that expect() did not")
        readers = Groups.of(slots, route.received)

        def begin(layer: int) -> Callable[[], Lookup]:
            if self.copies:  # they end in order, so the earlier microbatches' rows are there too
                wait_for(self.copies[number, layer])
            return partial(arrive, layer, route.fetch(self.served[layer], serving.dtype))

        def arrive(layer: int, wait: Callable[[], Tensor]) -> Lookup:
            rows = wait()
            if self.gradients:
                take_gradient = partial(self.gradients.add, route, layer, number)
                rows.requires_grad_().register_post_accumulate_grad_hook(take_gradient)
            for varying in (rows, readers.starts):
                vary_first_size(varying)
            return Lookup(rows, slots, *readers, serving.rows_per_token)

        return {layer: PendingLookup(partial(begin, layer)) for layer in self.served}

    def wait_for_copies(self) -> None:
        """Including those of lookups that nobody called."""
        for copy in self.copies.values():
            wait_for(copy)
