"""The one error that is shown to users without a traceback."""

import os
import signal
import sys
import time
from typing import NoReturn


class UsageError(ValueError):
    """A bad setting or input. The message names the cause and the fix."""


def exit_with(error: UsageError) -> NoReturn:
    """End a rank, with one message for each host. The launcher ends the other ranks while they wait their turn."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(10)
    sys.exit(f"error: {error}")
