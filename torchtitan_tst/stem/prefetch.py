"""Bring rows of tables in host memory to the device, while the microbatch before them runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor


class Prefetcher:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.worker = ThreadPoolExecutor(1, "stem-prefetch")
        if self.stream is not None:  # a new thread starts on GPU 0, and would take memory there
            self.worker.submit(torch.cuda.set_device, self.stream.device)

    def start(
        self, fill: Callable[[int, slice], Tensor], targets: dict[int, Tensor], parts: Sequence[slice]
    ) -> list[Future[torch.cuda.Event | None]]:
        """Copy `fill(layer, part)` into `targets[layer][part]` in the background, part by part."""
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())  # the targets' memory may still be in use
        return [self.worker.submit(self._copy, fill, targets, part) for part in parts]

    def _copy(
        self, fill: Callable[[int, slice], Tensor], targets: dict[int, Tensor], part: slice
    ) -> torch.cuda.Event | None:
        with torch.cuda.stream(self.stream):
            for layer, target in targets.items():
                rows = fill(layer, part)
                if self.stream is not None:
                    rows = torch.empty(rows.shape, dtype=target.dtype, pin_memory=True).copy_(rows)
                target[part].copy_(rows, non_blocking=True)
        return None if self.stream is None else self.stream.record_event()


def wait_for(part: Future[torch.cuda.Event | None]) -> None:
    if (event := part.result()) is not None:
        torch.cuda.current_stream().wait_event(event)
