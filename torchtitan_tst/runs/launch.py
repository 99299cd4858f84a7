"""Start this machine's ranks of a run, through torchrun."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchtitan_tst.errors import ERROR_FILE, UsageError
from torchtitan_tst.runs.stop import SIGNALS, signal_when_parent_dies, stop_signals

ONE_MACHINE = ("--standalone", "--local-addr=127.0.0.1")


@contextmanager
def launch(
    args: list[str], nproc: int | None, rendezvous: Sequence[str] = ONE_MACHINE, **popen: Any
) -> Iterator[subprocess.Popen[Any]]:
    """Run `torchtitan_tst.train` on `nproc` ranks, by default one a GPU, and wait for it at the end.

    torchrun kills its workers 30 seconds after a signal. So it is made deaf to them, and a signal to this
    process becomes a stop file, which gives the run as long as its save takes. A second Ctrl-C ends it at once.
    If a rank failed with a `UsageError`, that is raised here.
    """
    nproc = nproc or default_ranks()
    torchrun = [
        sys.executable,
        "-m",
        "torchtitan_tst.runs.torchrun",
        "--signals-to-handle=SIGQUIT",
        *rendezvous,
    ]
    command = [*torchrun, f"--nproc-per-node={nproc}", "-m", "torchtitan_tst.train", *args]
    threads = cores_per_rank(nproc)
    with tempfile.TemporaryDirectory() as folder:
        stop_file = Path(os.environ.get("TST_STOP_FILE") or Path(folder, "stop"))
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "TST_STOP_FILE": str(stop_file)}
        environment[ERROR_FILE] = str(error_file := Path(folder, "error"))

        def stop(number: int, frame: object) -> None:
            if number == signal.SIGINT and stop_file.exists():
                process.send_signal(signal.SIGQUIT)  # torchrun passes it on, and the ranks do not catch it
            else:
                stop_file.touch()
                with suppress(OSError):  # the signal may have come from a terminal that closed
                    print("Saving and stopping after this step. Ctrl-C stops at once.", file=sys.stderr)

        handlers = {number: signal.signal(number, stop) for number in stop_signals()}
        process = subprocess.Popen(command, env=environment, preexec_fn=_shield, **popen)
        try:
            yield process
        except BaseException:
            stop_file.touch()
            raise
        finally:
            process.wait()
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if error_file.exists():
            raise UsageError(error_file.read_text())


def cores_per_rank(ranks_here: int) -> int:
    """An equal share of the cores that this process may use."""
    return max(1, len(os.sched_getaffinity(0)) // ranks_here)


def _shield() -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal_when_parent_dies(signal.SIGKILL)  # the ranks then save and stop by themselves


def count_gpus() -> int:
    """The GPUs that torch sees. Counting them takes no memory on them."""
    import torch

    return torch.cuda.device_count()


def default_ranks() -> int:
    """One for each GPU, or one on the CPU."""
    return count_gpus() or 1
