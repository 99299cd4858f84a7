"""Checkpoints in each earlier format resume in this release.

stored/v1 is step 2 of the run in its run.toml, on the data that `inputs` makes. stored/v2 is a whole dump folder.
Never regenerate them: a new format gets a new folder.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from torchtitan_tst.runs.status import read_status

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


def two_sources(folder):
    np.save(folder / "more.npy", np.arange(2048, dtype=np.uint16) * 7 % 59)
    return inputs(folder) | {"data.train": f"{folder}/tokens.npy,{folder}/more.npy"}


def test_version_2_resumes_as_it_was_steered(train, tmp_path):
    """It has Muon, bigram rows, row-wise tables, two mixes and a rollback to step 2 that is still to be done."""
    stored = STORED.with_name("v2")
    shutil.unpack_archive(stored / "run.tar.xz", tmp_path, filter="data")
    assert read_status(tmp_path / "run").state == "finished"
    run = train(two_sources(tmp_path), config=stored / "run.toml", folder=tmp_path / "run")
    expected = [json.loads(line) for line in (stored / "metrics.jsonl").read_text().splitlines()]
    for name in ("step", "tokens", "lr", "loss", "grad_norm", "table_grad_norm"):
        assert run.column(name) == pytest.approx([line[name] for line in expected], rel=1e-4)
