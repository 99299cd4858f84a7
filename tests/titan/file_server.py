"""A custom_config_module that counts each rank's file calls under WATCHED, and makes rank 1's reads there fail."""

import errno
import os
import sys
import time
from pathlib import Path

import datasets.config

from torchtitan_tst.data import retry
from torchtitan_tst.data.loading import read_ahead
from torchtitan_tst.hosts.titan_toml.data import batches
from torchtitan_tst.hosts.titan_toml.trainer import Trainer
from torchtitan_tst.plugin import JobConfig  # noqa: F401

WATCHED, RANK = os.environ["WATCHED"], os.environ["RANK"]
datasets.config.USE_PARQUET_EXPORT = False  # That would call another host.
retry.WAIT_SECONDS = float(os.environ.get("RETRY_SECONDS", 0))
if "HANG" in os.environ:
    batches.GIVE_UP_SECONDS = read_ahead._CLOSING_SECONDS = 3
calls, pread, train = [], os.pread, Trainer.train
reads, failing_since = 0, None


def count(name, path):
    if isinstance(path, str | Path) and str(path).startswith(WATCHED):
        calls.append(name)


def counting(name, call):
    return lambda path, *args, **kwargs: count(name, path) or call(path, *args, **kwargs)


def failing_pread(descriptor, size, offset):
    """After FAIL_AFTER reads, all fail for FAIL_SECONDS."""
    global reads, failing_since
    if os.readlink(f"/proc/self/fd/{descriptor}").startswith(WATCHED):
        reads += 1
        if reads > int(os.environ["FAIL_AFTER"]):
            time.sleep(1000 if "HANG" in os.environ else 0)
            failing_since = failing_since or time.monotonic()
            if time.monotonic() < failing_since + float(os.environ.get("FAIL_SECONDS", "inf")):
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
    return pread(descriptor, size, offset)


def report_and_train(trainer):
    print(f"rank {RANK} made {len(calls)} file calls", flush=True)
    train(trainer)


sys.addaudithook(lambda event, args: event in ("open", "os.listdir", "os.scandir") and count(event, args[0]))
os.stat, os.lstat, Trainer.train = counting("stat", os.stat), counting("lstat", os.lstat), report_and_train
if "FAIL_AFTER" in os.environ and RANK == "1":
    os.pread = failing_pread
