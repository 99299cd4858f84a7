"""Copy the resolved config and the tokenizer into a run's dump folder, so that it describes itself."""

import json
from dataclasses import asdict
from pathlib import Path

from torchtitan_tst.data.tokenizer import TOKENIZER_FILES
from torchtitan_tst.files import write_whole
from torchtitan_tst.titan.flavors import is_tied
from torchtitan_tst.titan.run import Run

VERSION = 1


def describe_run(run: Run) -> None:
    (run.folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    resolved = {
        "version": VERSION,
        **run.config.to_dict(),
        "model_args": {**asdict(run.model_args), "enable_weight_tying": is_tied(run.model_args)},
        "schedule": asdict(run.schedule),
        "tables": run.start.stem,
    }
    write_whole(run.folder / "config.json", json.dumps(resolved, indent=2, default=str).encode() + b"\n")
    for name in TOKENIZER_FILES:
        if (file := Path(run.config.model.hf_assets_path, name)).is_file():
            write_whole(run.folder / "tokenizer" / name, file.read_bytes())
