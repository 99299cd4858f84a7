"""Bring rows of tables in host memory to the device, while the layers before them run."""

from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor

from torchtitan_tst.devices import worker_thread

Copy = Future[torch.cuda.Event | None]


class Prefetcher:
    """A thread that makes rows on the host, and a CUDA stream that copies them, both in the order asked."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.worker = worker_thread("stem-prefetch", device)

    def start(self, make_rows: Callable[[], Tensor], target: Tensor) -> Copy:
        """Copy `make_rows()` into `target` in the background. Pass the result to `wait_for`."""
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())  # the target's memory may still be in use
            target.record_stream(self.stream)
        return self.worker.submit(self._copy, make_rows, target)

    def _copy(self, make_rows: Callable[[], Tensor], target: Tensor) -> torch.cuda.Event | None:
        rows = make_rows()
        if self.stream is None:
            target.copy_(rows)
            return None
        with torch.cuda.stream(self.stream):
            pinned = torch.empty(rows.shape, dtype=target.dtype, pin_memory=True).copy_(rows)
            target.copy_(pinned, non_blocking=True)
        return self.stream.record_event()


def wait_for(copy: Copy) -> None:
    """Make the work that follows wait for a copy."""
    if (event := copy.result()) is not None:
        torch.cuda.current_stream().wait_event(event)
