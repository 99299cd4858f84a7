"""Requests to save and exit: a signal to this process, or a stop file."""

import os
import signal
from pathlib import Path

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
FILE = "STOP"


class StopRequest:
    """Make it early: until then, a signal kills the process."""

    def __init__(self) -> None:
        self.signalled = False
        self.files = [Path(name)] if (name := os.environ.get("TST_STOP_FILE")) else []
        for number in SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.signalled = True

    def watch(self, dump_folder: Path) -> None:
        self.files.append(dump_folder / FILE)

    def is_made(self, *, check_files: bool) -> bool:
        return self.signalled or (check_files and any(file.exists() for file in self.files))

    def clear(self) -> None:
        for file in self.files:
            file.unlink(missing_ok=True)
