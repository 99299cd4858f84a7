"""Read on a background thread, and be able to say whether the next items are there."""

import atexit
import threading
from collections import deque
from collections.abc import Callable

from torchtitan_tst.data.retry import give_up_when

_CLOSING_SECONDS = 30


class ReadAhead[T]:
    """Keeps the results of up to `depth` calls of `read` ready, in order. The thread calls `finish` as it ends."""

    def __init__(self, read: Callable[[], T], finish: Callable[[], None], depth: int) -> None:
        self._items: deque[T] = deque()
        self._error: Exception | None = None  # what the call after the last item raised
        self._changed, self._closed = threading.Condition(), threading.Event()
        # A daemon, since a read from a hung file server never returns.
        self._thread = threading.Thread(None, self._work, "read-ahead", (read, finish, depth), daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def has(self, count: int, seconds: float | None) -> bool:
        """Whether the next `count` items come within `seconds`. Raises what reading one of them raised."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._items) >= count or self._error, seconds)
            if len(self._items) < count and self._error:
                raise self._error
            return len(self._items) >= count

    def take(self) -> T:
        """Wait for the next item."""
        self.has(1, None)
        with self._changed:
            self._changed.notify_all()
            return self._items.popleft()

    def close(self) -> None:
        """Waits a while for the read under way, so that no thread is inside a library when Python exits."""
        atexit.unregister(self.close)
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self._thread.join(_CLOSING_SECONDS)

    def _work(self, read: Callable[[], T], finish: Callable[[], None], depth: int) -> None:
        give_up_when(self._closed)
        try:
            while not self._closed.is_set():
                item = read()
                with self._changed:
                    self._items.append(item)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._items) < depth or self._closed.is_set())
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
        finally:
            finish()
