"""The files by which a dump folder describes its run: config.json, tokenizer/ and metrics.jsonl."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchtitan_tst.data.tokenizer import TOKENIZER_FILES
from torchtitan_tst.titan.flavors import is_tied
from torchtitan_tst.titan.run import Run

VERSION = 1


def write_whole(path: Path, text: str) -> None:
    """Replace a file so that a kill leaves either the old one or the new one."""
    partial = path.with_name(f"{path.name}.tmp")
    partial.write_text(text, "utf-8")
    partial.replace(path)


def describe_run(run: Run) -> None:
    run.folder.mkdir(parents=True, exist_ok=True)
    resolved = {
        "version": VERSION,
        **run.config.to_dict(),
        "model_args": {**asdict(run.model_args), "enable_weight_tying": is_tied(run.model_args)},
        "schedule": asdict(run.schedule),
        "tables": run.start.stem,
    }
    write_whole(run.folder / "config.json", json.dumps(resolved, indent=2, default=str) + "\n")
    source, copy = Path(run.config.model.hf_assets_path), run.folder / "tokenizer"
    copy.mkdir(exist_ok=True)
    if source.resolve() != copy.resolve():
        for file in filter(Path.is_file, (source / name for name in TOKENIZER_FILES)):
            shutil.copyfile(file, copy / f"{file.name}.tmp").replace(copy / file.name)


class MetricsFile:
    """metrics.jsonl: one line a logged step, however often the run restarts."""

    def __init__(self, folder: Path, step: int) -> None:
        """Keep the lines up to `step`. Later ones are of steps to be done again, and move to another file."""
        self.path = folder / "metrics.jsonl"
        self.last: dict[str, Any] = {}
        self.last_offset = 0
        lines = self.path.read_text("utf-8").splitlines(keepends=True) if self.path.exists() else []
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        if dropped := lines[len(kept) :]:
            with (folder / "metrics.superseded.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(line for line in dropped if line.endswith("}\n"))
        write_whole(self.path, "".join(kept))

    def write(self, line: dict[str, Any]) -> None:
        """Append a line, or add these values to the last one if it is of the same step."""
        with self.path.open("r+b") as file:
            if line["step"] != self.last.get("step"):
                self.last, self.last_offset = {}, file.seek(0, 2)
            self.last |= line
            file.seek(self.last_offset)
            file.write(json.dumps(self.last).encode() + b"\n")
