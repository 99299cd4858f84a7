"""The one error that is shown to users without a traceback."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from torchtitan_tst.files import write_whole

ERROR_FILE = "TST_ERROR_FILE"  # set by our launcher, which shows what a rank writes there once all have ended


class UsageError(ValueError):
    """A bad setting or input. The message names the cause and the fix."""


def refuse_newer_format(what: object, version: int, newest: int) -> None:
    """Refuse something stored, such as a file, whose format version is above the newest that this release reads."""
    if version > newest:
        raise UsageError(
            f"{what} has format version {version}, from a newer torchtitan-tst. Upgrade torchtitan-tst to open it."
        )


def exit_with(error: UsageError) -> NoReturn:
    """End a rank, with one message for each host."""
    if path := os.environ.get(ERROR_FILE):
        with suppress(OSError):  # on a full disk, print it after all
            if not os.path.exists(path):
                write_whole(Path(path), str(error).encode())
            sys.exit(1)
    # torchrun ends the other ranks while they wait their turn.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(10)
    sys.exit(f"error: {error}")
