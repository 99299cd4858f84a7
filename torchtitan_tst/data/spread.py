"""Identify many files quickly: by a few of them spread over the list, or by all of them on several threads."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_THREADS, _PER_JOB = 16, 32


def digest(value: Any) -> str:
    """A hash of a JSON-serializable value, as 16 hexadecimal digits."""
    return sha256(json.dumps(value).encode()).hexdigest()[:16]


def spread(items: Sequence[T], most: int) -> list[T]:
    """All the items, or `most` of them at even distances."""
    count = min(most, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def map_files(function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """`map`, in order, for calls that mostly wait for a file server."""
    if len(items) <= _PER_JOB:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(_THREADS, "files") as pool:
        for start in range(0, len(items), _THREADS * _PER_JOB):  # which bounds the results that are held
            window = items[start : start + _THREADS * _PER_JOB]
            jobs = [window[first : first + _PER_JOB] for first in range(0, len(window), _PER_JOB)]
            for results in pool.map(lambda job: [*map(function, job)], jobs):
                yield from results
