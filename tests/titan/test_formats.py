"""A checkpoint saved by the first release resumes in this one.

stored/v1 is step 2 of the run in its run.toml, on the data that `inputs` makes. Never regenerate it:
a new format gets a new folder.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models

STORED = Path(__file__).parent / "stored/v1"


def inputs(folder):
    np.save(folder / "tokens.npy", np.arange(4096, dtype=np.uint16) ** 2 % 61)
    Tokenizer(models.WordLevel({str(n): n for n in range(64)}, unk_token="0")).save(
        str(folder / "tokenizer.json")
    )
    return {"model.hf_assets_path": folder, "data.train": folder / "tokens.npy"}


def test_version_1_resumes(train, tmp_path):
    shutil.unpack_archive(STORED / "step-2.tar.xz", tmp_path / "run/checkpoint", filter="data")
    run = train(inputs(tmp_path), config=STORED / "run.toml", folder=tmp_path / "run")
    expected = [json.loads(line) for line in (STORED / "metrics.jsonl").read_text().splitlines()][2:]
    for name in ("step", "tokens", "loss", "grad_norm", "table_grad_norm"):
        assert run.column(name) == pytest.approx([line[name] for line in expected], rel=1e-4)
