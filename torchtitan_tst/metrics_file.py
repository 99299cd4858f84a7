"""A dump folder's metrics.jsonl: one line a logged step, however often the run restarts."""

import json
from pathlib import Path
from typing import Any

from torchtitan_tst.files import write_whole

NAME = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole lines so far. The last may be cut short, by a kill or because it is being written."""
    path = folder / NAME
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


class MetricsFile:
    def __init__(self, folder: Path, step: int) -> None:
        """Keep the lines up to `step`. Later ones are of steps to be done again, and move to another file."""
        self.path = folder / NAME
        self.last: dict[str, Any] = {}
        self.last_offset = 0
        lines = read_metrics(folder)
        if later := [line for line in lines if line["step"] > step]:
            with (folder / "metrics.superseded.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(map(_to_text, later))
        write_whole(self.path, "".join(_to_text(line) for line in lines if line["step"] <= step).encode())

    def write(self, line: dict[str, Any]) -> None:
        """Append a line, or add these values to the last one if it is of the same step."""
        with self.path.open("r+b") as file:
            if line["step"] != self.last.get("step"):
                self.last, self.last_offset = {}, file.seek(0, 2)
            self.last |= line
            file.seek(self.last_offset)
            file.write(_to_text(self.last).encode())


def _to_text(line: dict[str, Any]) -> str:
    return json.dumps(line) + "\n"
