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
from torchtitan_tst.runs.ending import ENDING_FILE, Ending
from torchtitan_tst.runs.stop import SIGNALS, STOP_FILE, handling, signal_when_parent_dies, stop_signals

ONE_MACHINE = ("--standalone", "--local-addr=127.0.0.1")


class Torchrun(subprocess.Popen[Any]):
    """The torchrun process of `launch`, which fills in the rest when it has ended."""

    ending: Ending | None = None  # the first rank's, and so None on other machines
    asked_to_stop = False


@contextmanager
def launch(
    args: list[str], nproc: int | None, rendezvous: Sequence[str] = ONE_MACHINE, **popen: Any
) -> Iterator[Torchrun]:
    """Run `torchtitan_tst.train` on `nproc` ranks, by default one a GPU, and wait for it at the end.

    torchrun kills its workers 30 seconds after a signal. So it is made deaf to them, and a signal to this
    process becomes a stop file, which gives the run as long as its save takes. A second Ctrl-C ends it at once.
    If a rank failed with a `UsageError`, that is raised here.

    The ranks and their launcher speak through three files. A batch job or a sweep that starts `tst train` may name
    any of them in the environment, to stop the run or to learn how it ended.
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
    with tempfile.TemporaryDirectory() as folder:
        names = (STOP_FILE, ERROR_FILE, ENDING_FILE)
        files = {name: os.environ.get(name) or os.path.join(folder, name) for name in names}
        stop_file, error_file, ending_file = map(Path, files.values())
        environment = {"OMP_NUM_THREADS": str(cores_per_rank(nproc)), **os.environ, **files}

        def stop(number: int, frame: object) -> None:
            if number == signal.SIGINT and stop_file.exists():
                process.send_signal(signal.SIGQUIT)  # torchrun passes it on, and the ranks do not catch it
            else:
                stop_file.touch()
                with suppress(OSError):  # the signal may have come from a terminal that closed
                    print("Saving and stopping after this step. Ctrl-C stops at once.", file=sys.stderr)

        with handling(stop_signals(), stop):
            process = Torchrun(command, env=environment, preexec_fn=_shield, **popen)
            try:
                yield process
            except BaseException:
                stop_file.touch()
                raise
            finally:
                process.wait()
        if error_file.exists():
            raise UsageError(error_file.read_text())
        process.ending, process.asked_to_stop = Ending.read(ending_file), stop_file.exists()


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
