"""Requests to save and exit: a signal to this process, the death of its launcher, or a stop file."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torchtitan_tst.runs.folder import RunFolder

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
PR_SET_PDEATHSIG = 1
STOP_FILE = "TST_STOP_FILE"  # set by a launcher, which makes that file to stop what it has started

signalled = threading.Event()


def stop_signals() -> list[signal.Signals]:
    """The signals to catch. A process under nohup goes on ignoring the terminal."""
    return [n for n in SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


@contextmanager
def handling(signals: Iterable[signal.Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Give these signals another handler for a while."""
    earlier = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)


def listen() -> None:
    """Turn signals to this rank into a stop request. Call it early: until then, they kill the process."""
    for number in stop_signals():
        signal.signal(number, lambda *args: signalled.set())
    if (
        "TORCHELASTIC_RUN_ID" in os.environ
    ):  # torchrun gives a rank its own session, so it would train on alone
        signal_when_parent_dies(signal.SIGTERM)


def signal_when_parent_dies(number: signal.Signals) -> None:
    """Have Linux send this process a signal when its parent ends, however that happens."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(number))


def stop_file_exists(folder: RunFolder) -> bool:
    """The user's is in the dump folder. A launcher names one of its own, and removes that one itself."""
    return folder.stop_file.exists() or launcher_asks()


def launcher_asks() -> bool:
    """Whether the launcher that started this process has made its stop file."""
    return os.path.exists(os.environ.get(STOP_FILE, ""))
