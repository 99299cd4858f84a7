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
import time
from pathlib import Path
from typing import TextIO

from torchtitan_tst.errors import UsageError

SECONDS_HERE = 3  # for a job on this machine to finish exiting
SECONDS_ELSEWHERE = 120  # an NFS server takes 90 to notice that a machine has died
LOCAL_ONLY = re.compile(r"\b(localflock|nolock|local_lock=(?:all|posix))\b")

logger = logging.getLogger(__name__)


def hold(path: Path) -> TextIO:
    """Lock `path` until the returned file is closed. Raises `UsageError` if another job has it."""
    file, start, host = path.open("a+"), time.monotonic(), socket.gethostname()
    while not _try_lock(file, path.parent):
        file.seek(0)
        holder = file.read().strip() or "another job"
        if time.monotonic() - start > (SECONDS_HERE if holder.endswith(f" on {host}") else SECONDS_ELSEWHERE):
            file.close()
            raise UsageError(
                f"{path.parent} is in use by {holder}. Wait for it, stop it with `touch {path.parent}/STOP`, or "
                "choose another job.dump_folder."
            )
        time.sleep(0.5)
    job = f"SLURM job {os.environ['SLURM_JOB_ID']}, " if "SLURM_JOB_ID" in os.environ else ""
    file.truncate(0)
    print(f"{job}process {os.getpid()} on {host}", file=file, flush=True)
    if option := local_only_option(path.resolve(), Path("/proc/mounts").read_text()):
        _warn(path.parent, f"it is mounted with {option}, so a job on another machine would not see the lock")
    return file


def local_only_option(path: Path, mounts: str) -> str | None:
    """The option of `path`'s Lustre or NFS mount that keeps locks on one machine, if it has one."""
    entries = [line.split() for line in mounts.splitlines()]
    above = [(len(point), options) for _, point, _, options, *_ in entries if path.is_relative_to(point)]
    match = LOCAL_ONLY.search(max(above, default=(0, ""))[1])
    return match[1] if match else None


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
