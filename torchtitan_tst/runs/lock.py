"""Keep two jobs out of one dump folder.

It is a POSIX lock, which the file system drops when its process or its machine dies. So no kill or requeue can
leave it behind, and a forked data worker does not inherit it.
"""

import errno
import fcntl
import logging
import os
import re
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from torchtitan_tst.errors import UsageError

SECONDS_HERE = 3  # for a job on this machine to finish exiting
SECONDS_ELSEWHERE = 120  # an NFS server takes 90 to notice that a machine has died
SILENT_SECONDS = 1800  # after which a job whose lock cannot be seen is taken for dead
FLOCK = "hhqqi4x"  # Linux's struct flock: type, whence, start, length and process
LOCAL_ONLY = re.compile(r"\b(localflock|nolock|local_lock=(?:all|posix))\b")

logger = logging.getLogger(__name__)


def hold(path: Path) -> TextIO:
    """Lock `path` until the returned file is closed. Raises `UsageError` if another job has it."""
    file, start, host = path.open("a+"), time.monotonic(), socket.gethostname()
    job = f"SLURM job {os.environ['SLURM_JOB_ID']}, " if "SLURM_JOB_ID" in os.environ else ""
    while not _try_lock(file, path.parent):
        file.seek(0)
        holder = file.read().strip() or "another job"
        is_our_last_attempt = job and holder.startswith(job)  # which may still be saving
        patience = (
            SECONDS_HERE if holder.endswith(f" on {host}") and not is_our_last_attempt else SECONDS_ELSEWHERE
        )
        if time.monotonic() - start > patience:
            file.close()
            raise UsageError(
                f"{path.parent} is in use by {holder}. Wait for it, stop it with `touch {path.parent}/STOP`, or "
                "choose another job.dump_folder."
            )
        time.sleep(0.5)
    file.truncate(0)
    print(f"{job}process {os.getpid()} on {host}", file=file, flush=True)
    if option := local_only_option(path.resolve()):
        _warn(path.parent, f"it is mounted with {option}, so a job on another machine would not see the lock")
    return file


def is_held(path: Path, sign_of_life: Path) -> bool:
    """Whether another process holds the lock. Asking does not take it, and needs no right to write.

    Where the file system cannot say, a job that has not noted its release counts as alive while it keeps writing to
    `sign_of_life`.
    """
    if not path.exists():
        return False
    with path.open() as file:
        holder = file.read().strip()
        is_here = holder.endswith(f" on {socket.gethostname()}")
        with suppress(OSError):
            if is_here or not local_only_option(path.resolve()):
                question = struct.pack(FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
                return struct.unpack(FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, question))[0] != fcntl.F_UNLCK
    changed = max(each.stat().st_mtime for each in (path, sign_of_life) if each.exists())
    return bool(holder) and time.time() - changed < SILENT_SECONDS


def release(file: TextIO) -> None:
    """Let go of what `hold` returned."""
    with file:
        file.truncate(0)


def local_only_option(path: Path, mounts: str | None = None) -> str | None:
    """The option of `path`'s Lustre or NFS mount that keeps locks on one machine, if it has one."""
    match = LOCAL_ONLY.search(mount_of(path, mounts)[1])
    return match[1] if match else None


def mount_of(path: Path, mounts: str | None = None) -> tuple[str, str]:
    """The type and the options of the file system that an absolute path is on. `mounts` is as /proc/mounts."""
    entries = [line.split() for line in (mounts or Path("/proc/mounts").read_text()).splitlines()]
    above = [
        (len(point), kind, options) for _, point, kind, options, *_ in entries if path.is_relative_to(point)
    ]
    # Of two at one point, such as an automounter and its NFS, the later hides the earlier.
    return max(reversed(above), key=lambda entry: entry[0], default=(0, "", ""))[1:]


def _try_lock(file: TextIO, folder: Path) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        _warn(folder, f"{error.strerror}. Lustre needs the mount option flock, and NFS its lock daemon")
    return True


def _warn(folder: Path, reason: str) -> None:
    logger.warning(f"{folder} cannot be locked: {reason}. Make sure that only one job uses it.")
