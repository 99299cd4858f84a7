"""Read on a background thread, and be able to say whether the next items are there."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from torchtitan_tst.data.retry import give_up_when

T = TypeVar("T")


class ReadAhead(Generic[T]):
    """Keeps `depth` calls of `read` done or under way, in order. Once one has raised, all later ones raise that."""

    def __init__(self, read: Callable[[], T], depth: int) -> None:
        self._read, self._closed = read, threading.Event()
        self._error: Exception | None = None
        self._thread = ThreadPoolExecutor(1, "read-ahead", give_up_when, (self._closed,))
        self._pending: deque[Future[T]] = deque(self._thread.submit(self._next) for _ in range(depth))

    def take(self) -> T:
        """Wait for the next item."""
        item = self._pending[0].result()
        self._pending.popleft()
        self._pending.append(self._thread.submit(self._next))
        return item

    def has(self, count: int, seconds: float) -> bool:
        """Whether the next `count` items come within `seconds`. Raises what reading one of them raised."""
        last = self._pending[count - 1]
        if not wait([last], seconds).done:
            return False
        last.result()
        return True

    def close(self) -> None:
        """Waits for the read under way, so that no thread is inside a library when Python exits."""
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)

    def _next(self) -> T:
        if self._error:
            raise self._error
        try:
            return self._read()
        except Exception as error:
            self._error = error
            raise
