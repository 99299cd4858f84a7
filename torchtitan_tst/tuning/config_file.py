"""Write the tuned config: the user's own file, comments and all, with the chosen values put in."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_whole

MARK = "# Written by tst tune"


def check_destination(source: Path, out: Path) -> None:
    """Only an earlier result of `tst tune` may be replaced, and the folder must be writable."""
    if out.exists() and (
        out.samefile(source) or not out.is_file() or not out.read_bytes().startswith(MARK.encode())
    ):
        raise UsageError(f"--out {out} would replace a file of yours. Name a new one.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write in {out.parent}: {error.strerror}. Choose another --out.") from error


def write_tuned(source: str, changes: Mapping[str, Any], machine: str, out: Path) -> None:
    """`source` is the text of the config. A value of None removes its key."""
    if source.startswith(MARK):
        source = source.partition("\n")[2]
    document = tomlkit.parse(source)
    for key, value in changes.items():
        *sections, name = key.split(".")
        table: Any = document
        for section in sections:
            table.setdefault(section, {})
            table = table[section]
        if value is None:
            table.pop(name, None)
        else:
            table[name] = value
    write_whole(out, f"{MARK}, for {machine}.\n{tomlkit.dumps(document)}".encode())
