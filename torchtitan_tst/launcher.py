"""Start a run on this machine, through torchrun."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchtitan_tst.stop import SIGNALS


@contextmanager
def launch(args: list[str], nproc: int | None, **popen: Any) -> Iterator[subprocess.Popen[Any]]:
    """Run `torchtitan_tst.train` on `nproc` ranks, by default one a GPU, and wait for it at the end.

    torchrun kills its workers 30 seconds after a signal, so the first signal becomes a stop file, which gives
    the run as long as its save takes. A second one ends it at once.
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={nproc or _gpus() or 1}", "-m", "torchtitan_tst.train", *args]
    with tempfile.TemporaryDirectory() as folder:
        stop_file = Path(os.environ.get("TST_STOP_FILE") or Path(folder, "stop"))
        threads = max(1, len(os.sched_getaffinity(0)) // (nproc or _gpus() or 1))
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "TST_STOP_FILE": str(stop_file)}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **popen)

        def stop(number: int, frame: object) -> None:
            if stop_file.exists():
                process.send_signal(signal.SIGQUIT)  # torchrun passes it on, and the ranks do not catch it
            else:
                print("Stopping after this step. Signal again to stop at once.", file=sys.stderr)
                stop_file.touch()

        handlers = {number: signal.signal(number, stop) for number in (*SIGNALS, signal.SIGHUP)}
        try:
            yield process
        except BaseException:
            stop_file.touch()
            raise
        finally:
            process.wait()
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _gpus() -> int:
    import torch

    return torch.cuda.device_count()
