"""A dump folder's metrics.jsonl: one line a logged step, however often the run restarts.

A long run has millions of lines, so nothing here holds more than one.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtitan_tst.runs.folder import RunFolder

BLOCK = 1 << 16


def read_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    """The whole lines so far. The last may be cut short, by a kill or because it is being written."""
    if (path := RunFolder(folder).metrics).exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if _is_whole(line))


def latest_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    """The whole lines so far, from the last to the first."""
    return (line for _, line in _backwards(RunFolder(folder).metrics))


def last_metrics(folder: Path) -> dict[str, Any]:
    """The last whole line, or an empty one."""
    return next(latest_metrics(folder), {})


def _is_whole(line: bytes) -> bool:
    return line.rstrip().endswith(b"}")


def _backwards(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The whole lines from the last to the first, each with the offset of its line break."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end, rest = file.seek(0, 2), b""
        while start := file.tell():
            first = file.seek(max(0, start - BLOCK))
            lines = (file.read(start - first) + rest).split(b"\n")
            rest = lines.pop(0) if file.seek(first) else b""
            for line in reversed(lines):
                if _is_whole(line):
                    yield end, json.loads(line)
                end -= len(line) + 1


class MetricsFile:
    """The writer. Only one rank has it."""

    def __init__(self, folder: Path, step: int) -> None:
        """Keep the lines up to `step`. Later ones are of steps to be done again, and move to another file."""
        self.path = RunFolder(folder).metrics
        self.last: dict[str, Any] = {}
        self.last_offset = 0
        whole = next((end for end, _ in _backwards(self.path)), 0)
        kept = next((end for end, line in _backwards(self.path) if line["step"] <= step), 0)
        with self.path.open("a+b") as file:
            file.truncate(whole)
            if kept < whole:
                file.seek(kept + 1 if kept else 0)
                with (folder / "metrics.superseded.jsonl").open("ab") as superseded:
                    shutil.copyfileobj(file, superseded)
                    superseded.write(b"\n")
            file.truncate(kept)
            file.write(b"\n" if kept else b"")

    def write(self, line: dict[str, Any]) -> None:
        """Append a line, or add these values to the last one if it is of the same step."""
        with self.path.open("r+b") as file:
            if line["step"] != self.last.get("step"):
                self.last, self.last_offset = {}, file.seek(0, 2)
            self.last |= line
            file.seek(self.last_offset)
            file.write(json.dumps(self.last).encode() + b"\n")
