"""Identify many files quickly: by a few of them spread over the list, or by all of them on several threads."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import chain, islice
from typing import Any

_THREADS, _PER_JOB = 16, 16


def digest(value: Any) -> str:
    """A hash of a JSON-serializable value, as 16 hexadecimal digits."""
    return sha256(json.dumps(value).encode()).hexdigest()[:16]


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """All the items, or `most` of them at even distances."""
    count = min(most, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def map_files[T, U](function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """`map`, in order. Threads are used only while the calls mostly wait, as for a file server: they slow others."""

    def run(job: Sequence[T]) -> list[U]:
        return [function(item) for item in job]

    jobs = (items[start : start + _PER_JOB] for start in range(0, len(items), _PER_JOB))
    with ThreadPoolExecutor(_THREADS, "files") as pool:
        for job in jobs:
            began, worked = time.perf_counter(), time.thread_time()
            results = run(job)
            mostly_waited = time.perf_counter() - began > 4 * (time.thread_time() - worked)
            yield from results
            if mostly_waited:
                yield from chain.from_iterable(pool.map(run, islice(jobs, 4 * _THREADS)))
