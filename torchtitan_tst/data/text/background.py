"""Keep the tokenizer's threads busy while Python reads the next batch and handles the last."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_AHEAD = 3


def map_ahead[T, U](function: Callable[[T], U], items: Iterable[T]) -> Generator[U, None, None]:
    """`map`, in order, with a few calls under way. An error comes only when its item's turn does."""
    pool = ThreadPoolExecutor(_AHEAD - 1, "tokenize")
    pending: deque[Future[U]] = deque()
    try:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) == _AHEAD:
                    if pending[0].exception():
                        break
                    yield pending.popleft().result()
        except Exception as error:
            pending.append(Future())
            pending[-1].set_exception(error)
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
