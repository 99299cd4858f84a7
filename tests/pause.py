"""A `custom_config_module` whose run waits to be asked to stop, so that a test can act at a known step.

It waits at the switch, or with PAUSE=start before it has built anything. With PAUSE=fail it then crashes.
It makes the file `paused` in the working folder, and does not wait if that file is there already.
"""

import os
import time
from pathlib import Path

from torchtitan_tst.plugin import JobConfig, on_switch
from torchtitan_tst.runs import stop

__all__ = ["JobConfig"]


def pause(*args):
    if "LOCAL_RANK" not in os.environ or Path("paused").exists():
        return
    Path("paused").touch()
    while not (stop.signalled.is_set() or stop.launcher_asks()):
        time.sleep(0.05)
    time.sleep(3)  # a real step and save are not over at once
    if os.environ.get("PAUSE") == "fail":
        raise RuntimeError("a crash after the warning")


if os.environ.get("PAUSE") == "start":
    pause()
else:
    on_switch(pause)
