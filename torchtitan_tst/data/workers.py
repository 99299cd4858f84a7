"""Run parts of `tst tokenize` in several processes, where one Python thread cannot feed all the cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import Any

from torchtitan_tst.data.parts import Advance, Job, Part
from torchtitan_tst.errors import UsageError

CORES_PER_PROCESS = 8

_totals: Any = None
_encoder = cache(Job.load_encoder)


def cores() -> int:
    """Those this process may use, which under SLURM are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_processes(parts: Sequence[Part], job: Job, processes: int, advance: Advance) -> None:
    """Tokenize the parts in a pool of processes, and tell `advance` the work and tokens newly done."""
    context = multiprocessing.get_context("spawn")
    totals: Any = context.Array("q", 2)
    alive, held = context.Pipe(duplex=False)
    setup = totals, -(-cores() // processes), alive
    with held, ProcessPoolExecutor(processes, context, _start_worker, setup) as pool:
        try:
            pending, shown = {pool.submit(_run, part, job) for part in parts}, (0, 0)
            while pending:
                finished, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                size, tokens = totals.get_obj()
                advance(size - shown[0], tokens - shown[1])
                shown = size, tokens
        except BrokenProcessPool as error:
            raise UsageError(
                "A worker was killed. Run this again, with fewer --processes if memory is short."
            ) from error
        except BaseException:
            held.close()
            raise


def _start_worker(totals: Any, threads: int, alive: Any) -> None:
    global _totals
    _totals = totals
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        alive.poll(None)  # The other end closes when the parent gives up, or is killed.
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _run(part: Part, job: Job) -> None:
    def advance(size: int, tokens: int) -> None:
        with _totals.get_lock():
            _totals[0] += size
            _totals[1] += tokens

    part.run(job, _encoder(job), advance)
