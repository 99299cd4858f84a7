"""Write files so that a kill never leaves half of one."""

import json
import os
from pathlib import Path
from typing import Any
from uuid import uuid4


def write_json(path: Path, value: Any) -> None:
    """Write `value` as indented JSON, so that the file appears whole or not at all."""
    write_whole(path, json.dumps(value, indent=1).encode() + b"\n")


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
