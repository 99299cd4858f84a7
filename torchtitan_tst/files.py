"""Write files so that a kill never leaves half of one, and writers can take turns."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4


def write_json(path: Path, value: Any) -> None:
    """Write `value` as indented JSON, so that the file appears whole or not at all."""
    write_whole(path, json.dumps(value, indent=1).encode() + b"\n")


@contextmanager
def taking_turns(lock: Path) -> Iterator[None]:
    """Wait for other processes that do the same. A file system without locks, as Lustre can be, lets all through."""
    with lock.open("a") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def draft_of(path: Path) -> Path:
    """A hidden name, for this writer alone, under which to build a file."""
    return path.with_name(f".{path.name}.{uuid4().hex}")


def write_whole(path: Path, content: bytes) -> None:
    """Write a file so that it is either whole or absent, even if several tasks write it at once."""
    draft = draft_of(path)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
