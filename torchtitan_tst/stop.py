"""Requests to save and exit: a signal to this process, or a stop file."""

import os
import signal
from pathlib import Path

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
FILE = "STOP"


class StopRequest:
    """Make it early: until then, a signal kills the process. Without `listen`, a signal always does."""

    def __init__(self, *, listen: bool = True) -> None:
        self.signalled = False
        for number in SIGNALS if listen else ():
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.signalled = True


def stop_file_exists(dump_folder: Path) -> bool:
    """The user's is in the dump folder. A launcher names one of its own, and removes that one itself."""
    return (dump_folder / FILE).exists() or os.path.exists(os.environ.get("TST_STOP_FILE", ""))
