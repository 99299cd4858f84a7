"""A `custom_config_module` that asks its run to stop, as a user would, during the first step after the switch."""

import os
import signal

from torchtitan_tst.plugin import JobConfig, on_switch

__all__ = ["JobConfig"]

on_switch(lambda *args: os.kill(os.getpid(), signal.SIGUSR1))
