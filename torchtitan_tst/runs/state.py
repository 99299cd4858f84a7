"""A dump folder's state.json: whether its latest launch has ended, and how. This file imports no torch."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.files import write_json
from torchtitan_tst.runs import lock
from torchtitan_tst.runs.folder import RunFolder

VERSION = 1
MAX_ERROR_CHARACTERS = 2000


def now() -> str:
    """The time, as a run's files give it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class LaunchState:
    """A launch that is killed leaves "started" behind, with no lock on the folder."""

    state: Literal["started", "ended", "failed"] = "ended"
    step: int | None = None
    """The last that it took, once it has ended."""
    error: str | None = None
    """The last error of this launch or an earlier one."""
    error_time: str | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> "LaunchState":
        """A folder of an earlier release has no such file."""
        if not folder.state_file.exists():
            return cls()
        try:
            values = json.loads(folder.state_file.read_bytes())
            refuse_newer_format(folder.state_file, values.pop("version"), VERSION)
            return cls(**values)
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"{folder.state_file} is damaged: {error!r}. Delete it.") from error

    def write(self, folder: RunFolder) -> None:
        """Replace the folder's."""
        write_json(folder.state_file, {"version": VERSION, **asdict(self)})


def is_running(folder: RunFolder) -> bool:
    """Whether a job has the folder. After one rank has failed, the others may take a while to let go of it."""
    return lock.is_held(folder.lock_file, folder.metrics) and LaunchState.read(folder).state != "failed"


def note_start(folder: RunFolder) -> None:
    """A launch has taken the folder."""
    replace(LaunchState.read(folder), state="started", step=None).write(folder)


def note_end(folder: RunFolder, step: int) -> None:
    """The launch has stopped or finished, with all its saves done."""
    replace(LaunchState.read(folder), state="ended", step=step).write(folder)


def note_failure(folder: RunFolder, error: BaseException) -> None:
    """Any rank may call it. The first to do so has the cause, since the others only miss that rank."""
    with suppress(OSError, UsageError):  # the error may be that the disk is full
        if LaunchState.read(folder).state == "started":
            _failed(error).write(folder)


def note_refusal(folder: RunFolder, error: UsageError) -> None:
    """A launch has failed before it could take the folder, as a requeued job does if its data has gone."""
    with suppress(OSError, UsageError):
        if folder.description() and not lock.is_held(folder.lock_file, folder.metrics):
            _failed(error).write(folder)


def _failed(error: BaseException) -> LaunchState:
    text = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    return LaunchState("failed", None, text[:MAX_ERROR_CHARACTERS], now())
