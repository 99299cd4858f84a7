"""A bar at the bottom of the terminal, under the log."""

import sys
from contextlib import ExitStack

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from torchtitan_tst.runs.progress import Progress


class ProgressBar:
    """It appears with the first `show`, once start-up has printed its lines."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._open = ExitStack()

    def show(self, progress: Progress) -> None:
        """Draw it again."""
        if self._bar is None:
            bar = tqdm(total=1, bar_format="{bar} {desc}", file=sys.stdout, leave=False, dynamic_ncols=True)
            self._bar = self._open.enter_context(bar)
            self._open.enter_context(logging_redirect_tqdm())
        self._bar.n = progress.share_done
        self._bar.set_description_str(str(progress))

    def close(self) -> None:
        """Take it away, and let the log write straight to the terminal again."""
        self._open.close()
