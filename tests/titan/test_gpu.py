"""Whole runs on CUDA devices, against the same runs on the CPU."""

import subprocess
import sys

import pytest
import torch

from tests.runs import Result

pytestmark = pytest.mark.gpu

STEM = {"stem.layers": "1/2"}
FAST = {"training.mixed_precision_param": "bfloat16", "compile.enable": True}


@pytest.mark.parametrize(
    ("model", "how", "tolerance"),
    [({}, {}, 1e-3), (STEM, {}, 1e-3), (STEM, {"stem.placement": "host"}, 1e-3), (STEM, FAST, 0.05)],
)
def test_a_run_matches_the_cpus(train, tmp_path, model, how, tolerance):
    seed = train.once({**model, "checkpoint.create_seed_checkpoint": True})
    _, config, *flags = train.args(
        tmp_path, {**model, **how, "checkpoint.initial_load_path": seed.checkpoint(0)}
    )
    nproc = min(2, torch.cuda.device_count())
    subprocess.run(
        [sys.executable, "-m", "torchtitan_tst", "train", config, f"--nproc={nproc}", *flags], check=True
    )
    Result(tmp_path).assert_close_to(train.once(model), rel=tolerance)
