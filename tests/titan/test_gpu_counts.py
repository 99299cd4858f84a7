"""The shipped configs at full size on one GPU, as rank 0 of a group that exists in name only."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.runs import ROOT
from tests.test_papers import GIB, MODELS
from torchtitan_tst.hosts.titan_toml.dry_run import dry_run
from torchtitan_tst.hosts.titan_toml.model.memory import on_device

pytestmark = [pytest.mark.gpu, pytest.mark.counts]

DENSE = [name for name in MODELS if name != "tst-10b-a1b" and not name.startswith("fast-")]
STEPS = 7  # with a ratio of 0.3, the switch comes after step 2


@pytest.fixture(scope="module")
def count(assets, tmp_path_factory):
    done = {}

    def count(name, *flags):
        if (name, flags) in done:
            return done[name, flags]
        folder, gpus = tmp_path_factory.mktemp(name), int(MODELS[name][0])
        vocab = 32_000 if name == "stem-350m" else 128_256
        np.save(folder / "ids.npy", (np.random.default_rng(0).zipf(1.2, 8_000_000) % vocab).astype(np.uint32))
        config = (ROOT / f"train_configs/{name}.toml").read_text()
        (folder / "run.toml").write_text(re.sub(r"(?m)^validation = .*", "", config))
        args = [
            *(f"--job.config_file={folder}/run.toml", f"--job.dump_folder={folder}/run"),
            *(f"--model.hf_assets_path={assets}/tokenizer", f"--data.train={folder}/ids.npy"),
            *("--data.no-check-tokenizer", "--checkpoint.no-enable", "--validation.no-enable"),
            *(f"--training.steps={STEPS}", *flags),
        ]
        planned = on_device(dry_run(args, gpus, 178 * GIB).memory)
        if planned > 0.9 * torch.cuda.get_device_properties(0).total_memory:
            pytest.skip("needs a GPU with more memory")
        env = {**os.environ, "NGPU": str(gpus), "LOCAL_RANK": "0", "COUNTS": str(folder / "counts.json")}
        command = [sys.executable, "-m", "tests.titan.count_steps", *args, "--comm.mode=fake_backend"]
        job = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        assert job.returncode == 0, (job.stdout + job.stderr)[-6000:]
        counts = json.loads((folder / "counts.json").read_text())
        done[name, flags] = {**counts, "planned": planned, "log": job.stdout + job.stderr}
        return done[name, flags]

    return count


@pytest.mark.parametrize(
    ("name", "flags"), [("tst-270m", ()), ("stem-1b", ()), ("stem-1b", ("--stem.placement=host",))]
)
def test_a_step_waits_for_the_device_once_and_compiles_nothing(count, name, flags):
    steps = count(name, *flags)["steps"]
    for step in steps[1:]:  # the last is logged
        ours = [file for file in step["syncs"] if "/torchtitan/" not in file]
        assert len(ours) == 1, ours
    assert steps[0]["graphs"] == steps[-1]["graphs"] > 0


def test_the_levers_add_no_wait_and_compile_nothing_after_the_switch(count):
    levers = ["--optimizer.name=Muon", "--optimizer.no_weight_decay=*norm", "--loss.z_loss=1e-4"]
    levers += ["--stem.layers=1/3", "--stem.bigram_rows=100000", "--stem.optimizer=rowwise"]
    counts = count("tst-270m", *levers, "--training.local_batch_size=4", "--training.global_batch_size=64")
    for step in counts["steps"][1:]:
        ours = [file for file in step["syncs"] if "/torchtitan/" not in file]
        assert len(ours) == 1, ours
    assert counts["orthogonalized"] >= STEPS
    after_the_switch = counts["steps"][2:]
    assert len({(step["graphs"], step["kernels"]) for step in after_the_switch}) == 1
    assert after_the_switch[0]["kernels"] > 0
    assert after_the_switch[-1]["peak"] <= 1.01 * after_the_switch[1]["peak"]
    assert counts["planned"] == pytest.approx(max(step["peak"] for step in counts["steps"]), rel=0.1)


@pytest.mark.parametrize("name", DENSE)
def test_the_planned_memory_is_the_allocators_peak(count, name):
    counts = count(name)
    assert counts["planned"] == pytest.approx(max(step["peak"] for step in counts["steps"]), rel=0.05)


def test_a_compiled_block_has_four_products_and_none_is_complex(count):
    forward, backward = count("tst-270m")["code"]
    assert [code.count("extern_kernels.mm(") for code in (forward, backward)] == [4, 8]
    eager = set(re.findall(r"(?m)^ +\w+ = torch\.ops\.aten\.(\w+)", forward + backward))
    assert {name for name in eager if "attention" not in name} == {"view_as_real"}


@pytest.mark.parametrize(
    ("converter", "capability", "more"),
    [
        ("float8", (8, 9), ()),
        ("mx", (10, 0), ()),
        (
            "mx",
            (10, 0),
            ("--compile.no-enable", "--model.dim=576", "--model.n_heads=8"),
        ),  # no multiple of 128
    ],
)
def test_low_precision_starts(count, converter, capability, more):
    if torch.cuda.get_device_capability() < capability:
        pytest.skip("needs a newer GPU")
    flags = f"--model.converters=quantize.linear.{converter}", "--model.print_after_conversion"
    counts = count("stem-1b", *flags, "--model.n_layers=1", "--stem.layers=0", *more)
    assert re.search(r"\(w1\): (Float8|MXFP8)Linear", counts["log"]) and "(output): Head" in counts["log"]
    assert len(counts["steps"]) == STEPS
    assert more or "_scaled_mm" in "".join(counts["code"])
