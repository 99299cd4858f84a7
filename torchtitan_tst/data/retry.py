"""Repeat a read that failed for a reason that usually passes, such as an outage of the hub or a stale NFS handle."""

import errno
import logging
import threading
from collections.abc import Callable

# The `datasets` library tries as often, and waits as long, when it streams from the hub.
ATTEMPTS = 20
WAIT_SECONDS, SERVER_ERROR_SECONDS, RATE_LIMIT_SECONDS = 5, 20, 60
# What NFS and Lustre report while a server restarts, or after it has dropped a client.
_PASSING_ERRORS = (errno.ESTALE, errno.EIO, errno.EAGAIN, errno.ENOTCONN, errno.EHOSTDOWN)

logger = logging.getLogger(__name__)
_this_thread, _NEVER = threading.local(), threading.Event()


def retrying[T](what: object, read: Callable[[], T]) -> T:
    """Call `read` until it succeeds. Raises its last error if that is not a passing one, or if it lasts too long."""
    for attempt in range(1, ATTEMPTS):
        try:
            return read()
        except OSError as error:
            seconds = _seconds_to_wait(error, attempt)
            if seconds is None:
                raise
            logger.warning(
                f"Cannot read {what}: {cause_of(error)}. Trying again in {seconds} s ({attempt} of {ATTEMPTS})."
            )
            if getattr(_this_thread, "give_up", _NEVER).wait(seconds):
                raise
    return read()


def give_up_when(event: threading.Event) -> None:
    """From now on, `retrying` on this thread stops waiting as soon as `event` is set."""
    _this_thread.give_up = event


def cause_of(error: BaseException) -> str:
    """An error's own words, on one line and without a full stop."""
    return " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")


def _seconds_to_wait(error: OSError, attempt: int) -> float | None:
    """None if waiting would not help."""
    if (response := getattr(error, "response", None)) is not None:  # the hub has answered
        if response.status_code == 429:
            return RATE_LIMIT_SECONDS
        return SERVER_ERROR_SECONDS if response.status_code >= 500 else None
    if error.errno == errno.ESTALE and attempt == 1:
        return 0  # opening the file again is usually enough
    if error.errno in _PASSING_ERRORS or isinstance(error, ConnectionError | TimeoutError):
        return WAIT_SECONDS
    return None
