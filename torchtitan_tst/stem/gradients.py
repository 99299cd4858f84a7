"""Collect the gradient of a step's rows, one table at a time, while the backward pass goes on.

On a GPU, all of it happens on a second CUDA stream. As soon as a table has the gradient of its last microbatch,
that stream sums it over the replicas and, for a table in host memory, copies it down.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_tst.devices import large_empty
from torchtitan_tst.stem.exchange import Layout, Route
from torchtitan_tst.stem.plan import StepPlan
from torchtitan_tst.stem.store import Store


class Gradients:
    """After `finish`, `summed[layer]` is `(touched rows, columns)` in fp32, on the store's device.

    For a row-wise optimizer, `squares[layer]` is then `(touched rows, 1)`: each row's sum of squares over all ranks.
    """

    def __init__(
        self,
        plan: StepPlan,
        store: Store,
        layout: Layout,
        device: torch.device,
        stream: torch.cuda.Stream | None,
    ) -> None:
        self.shape, self.to_host = (len(plan.touched), store.columns), store.device.type != device.type
        self.layout, self.device, self.stream = layout, device, stream
        self.summed: dict[int, Tensor] = {}
        self.squares: dict[int, Tensor] = {}
        self._keeps_squares = store.is_rowwise
        self._totals: dict[int, Tensor] = {}
        self._awaited = {layer: set(range(len(plan.microbatches))) for layer in store.layers}

    def add(self, route: Route, layer: int, microbatch: int, rows: Tensor) -> None:
        """Take the gradient of the rows that one microbatch read from one table."""
        grad, rows.grad = rows.grad, None
        assert grad is not None
        if layer in self.summed and self.layout.replicas is not None:
            raise RuntimeError("This table's gradient is already summed. Run one backward pass a microbatch.")
        with self._beside_the_main_stream():
            if self.stream is not None:
                grad.record_stream(self.stream)
            arrived = route.send_back(grad)
            if layer not in self._totals and arrived.shape == self.shape:  # every row, in order
                self._totals[layer] = arrived.contiguous()
            else:
                self._total(layer).index_add_(0, route.distinct, arrived)
            self._awaited[layer].discard(microbatch)
            if not self._awaited[layer]:
                self._complete(layer)

    def finish(self) -> Tensor:
        """Wait for every table's gradient. Returns their norm, over all ranks."""
        with self._beside_the_main_stream():
            for layer, awaited in self._awaited.items():
                if awaited:  # some microbatch had no backward pass through it
                    self._complete(layer)
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)
        # By rows first: one long sum loses digits, and how many would depend on the layout.
        squares = torch.stack([self._totals.pop(layer).norm(dim=1) for layer in self._awaited]).square_()
        if not self._keeps_squares:
            squares = squares.sum()
        for group in (self.layout.shards, self.layout.tensor):
            if group is not None:
                dist.all_reduce(squares, group=group)
        if self._keeps_squares:
            kept = squares.to("cpu", non_blocking=True) if self.to_host else squares
            self.squares = dict(zip(self._awaited, kept[..., None], strict=True))
        return squares.sum().sqrt()

    def _total(self, layer: int) -> Tensor:
        if layer not in self._totals:
            self._totals[layer] = large_empty(*self.shape, torch.float32, self.device).zero_()
        return self._totals[layer]

    def _complete(self, layer: int) -> None:
        total = self._total(layer)
        if self.layout.replicas is not None:
            dist.all_reduce(total, group=self.layout.replicas)
        self.summed[layer] = total.to("cpu", non_blocking=True) if self.to_host else total

    @contextmanager
    def _beside_the_main_stream(self) -> Iterator[None]:
        # Waiting first also makes it safe for the main stream to use, and free, what this one has allocated.
        if self.stream is None:
            yield
        else:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                yield
