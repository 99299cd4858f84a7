"""Train a model's tables: plan a step from its token ids, serve each microbatch, then update.

    numbers = [tables.expect(ids) for ids in microbatches]
    tables.plan()                              # optional, and best done a step ahead
    for ids, number in zip(microbatches, numbers):
        lookups = tables.fetch(ids, number)    # in the model: feed_forward(x, lookup=lookups[layer]())
        model(ids, lookups).backward()
    tables.step(lr, weight_decay, max_norm)

A step works on a copy of just the rows that its tokens touch, with a gradient of the same size. Only a CPU that
is given a large share of the rows works on whole tables.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from torchtitan_tst.devices import to_device, worker_thread
from torchtitan_tst.stem import adamw
from torchtitan_tst.stem.exchange import Layout
from torchtitan_tst.stem.gradients import Gradients
from torchtitan_tst.stem.plan import Planner, StepPlan
from torchtitan_tst.stem.prefetch import Prefetcher
from torchtitan_tst.stem.step import PendingLookup, Serving, Step
from torchtitan_tst.stem.store import Store, Table


@dataclass
class _Announced:
    """A step whose ids are known, and whose update has not happened yet."""

    unfetched: dict[int, Tensor]  # ids by microbatch
    plan: Future[StepPlan]
    address: Future[tuple[Tensor, Tensor]] | None = None
    revision: int = -1  # of the store, when `address` was asked for
    running: Step | None = None
    norm: Tensor | None = None


class Tables:
    """`store` holds `layout.columns(width)`. Rows are served on `device`, in `dtype`.

    Gradients are summed over ranks, then multiplied by `grad_scale`. With `host`, the store is in host memory,
    and a background thread reads and updates it. All ranks of a layout make the same calls in the same order.
    With `bigrams`, all ids are as `formula.with_bigrams` gives them.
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
        bigrams: bool = False,
    ) -> None:
        self.store, self.device = store, device
        self.last_norm = torch.zeros(())
        prefetcher = Prefetcher(device) if host else None
        self._serving = Serving(store, width, layout, device, dtype, prefetcher, 2 if bigrams else 1)
        self._planner = Planner(layout, store.vocab, device, on_cpu=store.device.type == "cpu")
        self._planning = worker_thread("stem-plan", device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._expected: list[Tensor] = []
        self._steps: deque[_Announced] = deque()

    def expect(self, ids: Tensor) -> int:
        """Announce a microbatch, and get its number in its step. Ids on the CPU cost no wait for the device."""
        self._expected.append(ids.to("cpu", copy=True).flatten())
        return len(self._expected) - 1

    def plan(self) -> None:
        """Make one step of the microbatches announced since the last call, and plan it in the background.

        Call it before the step ahead of this one runs, and planning costs no time. If you never call it, a step's
        first `fetch` does.
        """
        if not self._expected:
            raise RuntimeError("call expect() for all of a step's microbatches before its first fetch()")
        microbatches, self._expected = self._expected, []
        clocks, step = self.store.clocks.copy(), self.store.idle.step
        earlier = [announced.plan for announced in self._steps]

        def plan_after_the_earlier_steps() -> StepPlan:
            for ahead, plan in enumerate(earlier, 1):
                clocks[plan.result().touched] = step + ahead
            return self._planner.plan(microbatches, clocks, training=True)

        plan = self._planning.submit(plan_after_the_earlier_steps)
        self._steps.append(_Announced(dict(enumerate(microbatches)), plan))

    def fetch(self, ids: Tensor, microbatch: int | None = None) -> dict[int, PendingLookup]:
        """Each layer's lookup for `ids: (…, bag)`. A step's microbatches may come in any order.

        `microbatch` is the number that `expect` gave. Without it, the microbatch is found by its ids, which waits
        for the device if they are there. Without gradients, ids need not be announced.
        """
        if not torch.is_grad_enabled():
            return self._evaluate(ids)
        if not self._steps:
            self.plan()
        announced = self._steps[0]
        number = _find(announced.unfetched, ids) if microbatch is None else microbatch
        if announced.unfetched.pop(number, None) is None:
            raise RuntimeError(
                "fetch() got a microbatch that expect() did not, or got it for the second time"
            )
        if announced.running is None:
            plan, address = announced.plan.result(), self._ask_for_address(announced).result()
            gradients = Gradients(plan, self.store, self._serving.layout, self.device, self._stream)
            announced.running = Step(self._serving, plan, address, gradients)
        return announced.running.fetch(ids, number)

    def grad_norm(self) -> Tensor:
        """The norm of all tables' gradient, over all ranks. Call it after the last backward pass."""
        announced, (step, gradients) = self._steps[0], self._running()
        if announced.norm is None:
            step.wait_for_copies()
            announced.norm = gradients.finish() * self.grad_scale
        return announced.norm

    def step(self, lr: float, weight_decay: float, max_norm: float) -> None:
        """Clip the step's gradient to `max_norm`, and update the rows. Host tables finish in the background."""
        store, (step, gradients) = self.store, self._running()
        self.last_norm = self.grad_norm()
        divisor = ((self.last_norm + 1e-6) / max_norm).clamp(min=1).div(self.grad_scale)
        divisor = divisor.to(store.device, non_blocking=True)
        wait_for_gradients = _copies_so_far() if gradients.to_host else lambda: None
        how = adamw.Update(store.idle.step + 1, lr, weight_decay, store.idle.betas, store.idle.eps)
        address = step.ids, step.coefficients

        def update(rows: Tensor | None, grad: Tensor, squares: Tensor | None, table: Table) -> None:
            wait_for_gradients()
            means = () if squares is None else (squares / self._serving.width,)
            if rows is None:
                store.optimizer.update_in_place(table, grad, divisor, how, *means)
            else:
                store.optimizer.update(table, *address, rows, grad, divisor, how, *means)

        for layer in store.layers:
            grad, squares = gradients.summed.pop(layer), gradients.squares.pop(layer, None)
            store.update(layer, partial(update, step.rows.pop(layer, None), grad, squares))
        if prefetcher := self._serving.prefetcher:
            # The next step asks for the tables one by one, so its first layers run beside the later updates.
            prefetcher.worker.submit(store.table, store.layers[0])
        else:
            store.apply_updates()
        store.advance(step.plan.touched, lr, weight_decay)
        self._steps.popleft()
        if self._steps:
            self._ask_for_address(self._steps[0])

    def _running(self) -> tuple[Step, Gradients]:
        step = self._steps[0].running if self._steps else None
        if step is None or step.gradients is None:
            raise RuntimeError("no microbatch has run since the last step")
        return step, step.gradients

    def _ask_for_address(self, announced: _Announced) -> Future[tuple[Tensor, Tensor]]:
        """This part of a plan depends on the last step's learning rate, so it cannot be made any sooner."""
        if announced.address is None or announced.revision != self.store.revision:
            plan, announced.revision = announced.plan, self.store.revision
            announced.address = self._planning.submit(lambda: self._address(plan.result().touched))
        return announced.address

    def _address(self, touched: np.ndarray) -> tuple[Tensor, Tensor]:
        device = self.store.device
        return to_device(touched, device), to_device(self.store.coefficients(touched), device)

    def _evaluate(self, ids: Tensor) -> dict[int, PendingLookup]:
        # On the planning thread too, which keeps the collectives in one order on all ranks.
        plan = self._planning.submit(
            self._planner.plan, [ids.cpu()], self.store.clocks, training=False
        ).result()
        address = self._planning.submit(self._address, plan.touched).result()
        return Step(self._serving, plan, address, None).fetch(ids, 0)


def _copies_so_far() -> Callable[[], None]:
    """A function with which another thread sleeps until the GPU has done what it has been given until now."""
    event = torch.cuda.Event(blocking=True)
    event.record()
    return cache(event.synchronize)


def _find(unfetched: dict[int, Tensor], ids: Tensor) -> int:
    """The first microbatch with these ids, or -1. With only one left, `Step.fetch` checks them on the device."""
    if len(unfetched) == 1:
        return next(iter(unfetched))
    wanted = ids.cpu().flatten()
    return next((number for number, known in unfetched.items() if torch.equal(known, wanted)), -1)
