"""Train a model's tables: plan a step from its token ids, serve each microbatch, then update.

    for ids in microbatches:
        tables.expect(ids)
    for ids in microbatches:
        lookups = tables.fetch(ids)    # in the model: feed_forward(x, lookup=lookups[layer]())
        model(ids, lookups).backward()
    tables.step(lr, weight_decay, max_norm)

A step works on a copy of just the rows that its tokens touch, with a gradient of the same size.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_tst.devices import large_empty
from torchtitan_tst.stem import adamw
from torchtitan_tst.stem.exchange import Layout, Route, from_all, to_device
from torchtitan_tst.stem.feed_forward import Lookup
from torchtitan_tst.stem.groups import Groups
from torchtitan_tst.stem.prefetch import Prefetcher, wait_for
from torchtitan_tst.stem.store import Store

Lookups = dict[int, Callable[[], Lookup]]  # each waits for its layer's rows


class Tables:
    """`store` holds `layout.columns(width)`. Rows are served on `device`, in `dtype`.

    Gradients are summed over ranks, then multiplied by `grad_scale`.
    """

    grad_scale = 1.0

    def __init__(
        self,
        store: Store,
        width: int,
        layout: Layout,
        device: torch.device,
        dtype: torch.dtype,
        *,
        host: bool,
    ) -> None:
        self.store, self.width, self.layout, self.device, self.dtype = store, width, layout, device, dtype
        self.prefetcher = Prefetcher(device) if host else None
        self._expected: list[np.ndarray] = []
        self._step: _Step | None = None
        self.last_norm = torch.zeros(())

    def expect(self, ids: Tensor) -> None:
        """Announce the next microbatch. Ids on the CPU cost no wait for the device."""
        self._expected.append(self._distinct(ids))

    def fetch(self, ids: Tensor) -> Lookups:
        """Start the exchange for `ids: (…, bag)`, all announced. Without gradients, they need not be."""
        if not torch.is_grad_enabled():
            return _Step(self, [self._distinct(ids)], training=False).fetch(ids)
        if self._step is None:
            self._step, self._expected = _Step(self, self._expected, training=True), []
        return self._step.fetch(ids)

    def grad_norm(self) -> Tensor:
        """The norm of all tables' gradient, over all ranks. Call it after the last backward pass."""
        assert self._step is not None, "no microbatch has run since the last step"
        return self._step.finish()

    def step(self, lr: float, weight_decay: float, max_norm: float) -> None:
        self.last_norm = self.grad_norm()
        step, store, self._step = self._step, self.store, None
        assert step is not None
        divisor = ((self.last_norm + 1e-6) / max_norm).clamp(min=1).div(self.grad_scale).to(store.device)
        how = adamw.Update(store.idle.step + 1, lr, weight_decay, store.idle.betas, store.idle.eps)
        for layer, table in store.tables.items():
            grad = step.grads.pop(layer)
            if grad.device != store.device:
                grad = torch.empty(grad.shape, pin_memory=True).copy_(grad)
            adamw.update(table, *step.address, step.rows.pop(layer), grad, divisor, how)
        store.idle.advance(lr, weight_decay)
        store.clocks[step.touched] = store.idle.step

    def _distinct(self, ids: Tensor) -> np.ndarray:
        present = np.zeros(self.store.vocab, bool)
        present[ids.cpu().numpy().ravel()] = True
        return np.flatnonzero(present).astype(np.int32)


class _Step:
    """The rows that some microbatches touch on any rank, brought up to date, and their gradient."""

    def __init__(self, tables: Tables, microbatches: list[np.ndarray], *, training: bool) -> None:
        self.tables, self.training = tables, training
        store, layout = tables.store, tables.layout
        wanted = list(zip(*from_all(microbatches, layout.shards), strict=True))

        # Rows go in the order in which they are first needed, so that each microbatch waits only for its own.
        first_use = np.full(store.vocab, len(wanted), np.int32)
        for number, by_rank in reversed(list(enumerate(wanted))):
            first_use[np.concatenate(by_rank)] = number
        first_use = np.min(from_all(first_use, layout.replicas if training else None), axis=0)
        touched = np.flatnonzero(first_use < len(wanted))
        # And then by how long they have idled, since neighbours are brought up to date together.
        self.touched = touched[np.lexsort((-store.clocks[touched], first_use[touched]))]
        self.places = np.empty(store.vocab, np.int64)
        self.places[self.touched] = np.arange(len(touched))
        self.microbatches: Iterator[tuple[int, tuple[np.ndarray, Sequence[np.ndarray]]]]
        self.microbatches = enumerate(zip(microbatches, wanted, strict=True))

        def buffers(dtype: torch.dtype, device: torch.device) -> dict[int, Tensor]:
            return {layer: large_empty(len(touched), store.columns, dtype, device) for layer in store.tables}

        self.address = store.address(self.touched)
        self.served = self.rows = buffers(torch.float32, store.device)
        self.parts = []
        if tables.prefetcher:
            ends = np.searchsorted(first_use[self.touched], np.arange(len(wanted) + 1))
            self.served = buffers(tables.dtype, tables.device)
            self.parts = tables.prefetcher.start(self._read, self.served, [slice(*p) for p in pairwise(ends)])
        else:
            for layer in store.tables:
                self._read(layer, slice(None))
        self.grads = buffers(torch.float32, tables.device) if training else {}
        for grad in self.grads.values():
            grad.zero_()
        self.in_flight: Callable[[], object] = _nothing
        self.norm: Tensor | None = None

    def _read(self, layer: int, part: slice) -> Tensor:
        (ids, coefficients), rows = self.address, self.rows[layer][part]
        adamw.read(self.tables.store.tables[layer], ids[part], coefficients[part], rows)
        return rows

    def fetch(self, ids: Tensor) -> Lookups:
        tables = self.tables
        if (microbatch := next(self.microbatches, None)) is None:
            raise RuntimeError("call expect() for all of a step's microbatches before its first fetch()")
        number, (mine, wanted) = microbatch
        distinct = to_device(mine.astype(np.int64), tables.device)
        ids = ids.reshape(-1, ids.shape[-1]).contiguous()
        slots = torch.searchsorted(distinct, ids).clamp_(max=len(mine) - 1)
        torch._assert_async((distinct[slots] == ids).all(), "fetch() got ids that expect() did not")
        readers = Groups.of(slots, len(mine))
        places = [self.places[of_rank] for of_rank in wanted]
        route = Route(places, tables.layout, tables.width, tables.device, self.training)
        if self.parts:
            wait_for(self.parts[number])

        def arrive(layer: int, wait: Callable[[], Tensor]) -> Lookup:
            rows = wait()
            if self.training:
                rows.requires_grad_().register_post_accumulate_grad_hook(
                    partial(self._send_back, route, layer)
                )
            for varying in (rows, readers.starts):
                torch._dynamo.maybe_mark_dynamic(varying, 0)
            return Lookup(rows, slots, *readers)

        return {
            layer: partial(arrive, layer, route.fetch(served, tables.dtype))
            for layer, served in self.served.items()
        }

    def _send_back(self, route: Route, layer: int, rows: Tensor) -> None:
        """This layer's gradient travels while the backward pass goes on to the next table."""
        assert rows.grad is not None
        earlier, self.in_flight = self.in_flight, route.send_back(rows.grad, self.grads[layer])
        rows.grad = None
        earlier()

    def finish(self) -> Tensor:
        if self.norm is None:
            layout = self.tables.layout
            self.in_flight()
            self.in_flight = _nothing
            for part in self.parts:
                wait_for(part)
            if layout.replicas is not None:
                for grad in self.grads.values():
                    dist.all_reduce(grad, group=layout.replicas)
            # By rows first: one long sum loses digits, and how many would depend on the layout.
            squares = torch.stack([grad.norm(dim=1).square().sum() for grad in self.grads.values()]).sum()
            for group in (layout.shards, layout.tensor):
                if group is not None:
                    dist.all_reduce(squares, group=group)
            self.norm = squares.sqrt() * self.tables.grad_scale
        return self.norm


def _nothing() -> None:
    pass
