"""Whole runs through torchrun and NCCL, against the same runs on the CPU."""

import os
import shutil
import subprocess

import pytest
import torch

from tests.runs import ONE_HOST, OURS, ROOT, STOCK, TORCHRUN, Result, free_port
from tests.titan.test_layouts import EP, HOST, MODELS, MUON, ONCE, PP, REPLICATE, TP

pytestmark = pytest.mark.gpu

SMALL = {"model.n_layers": 2, "training.steps": 4, "superposition.steps": 2, "training.seq_len": 8}
SMALL |= {
    "validation.freq": 4,
    "validation.steps": 1,
    "checkpoint.interval": 1,
    "checkpoint.keep_latest_k": 0,
}
STEM = {**SMALL, "stem.layers": "0,1", "model.ffn_dim": 46}
LEVERS = {**STEM, **MUON, "stem.bigram_rows": 101, "stem.optimizer": "rowwise"}
FAST = {"training.mixed_precision_param": "bfloat16", "compile.enable": True}
FAULTS = {"job.custom_config_module": "tests.titan.faults"}


def needs_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


@pytest.fixture
def on_gpus(train, tmp_path):
    def launch(model, how, nproc, entry=OURS, env=None):
        """Start from weights that the CPU drew, since a GPU draws others from the same seed."""
        needs_gpus(nproc)
        seed = train.once({**model, "checkpoint.create_seed_checkpoint": True})
        args = train.args(tmp_path, {**model, **how, "checkpoint.initial_load_path": seed.checkpoint(0)})
        command = [*TORCHRUN, *ONE_HOST, f"--nproc-per-node={nproc}", "-m", entry, *args]
        job = subprocess.run(
            command, cwd=ROOT, env={**os.environ, **(env or {})}, capture_output=True, text=True
        )
        return Result(tmp_path, job.stdout + job.stderr, job.returncode)

    return launch


def succeeded(run):
    assert run.code == 0, run.log[-6000:]
    assert "kernels match their PyTorch twins" in run.log
    return run


LAYOUTS = {
    "one": (STEM, {}, 1),
    "one-host": (STEM, HOST, 1),
    "fsdp": (STEM, {}, 2),
    "fsdp-host": (STEM, {**HOST, **ONCE}, 2),
    "ddp": (STEM, REPLICATE, 2),
    "ddp-host": (STEM, {**REPLICATE, **HOST}, 2),
    "tp": (STEM, TP, 2),
    "tp-host": (STEM, {**TP, **HOST}, 2),
    "hsdp": (STEM, REPLICATE, 4),
    "hsdp-host": (STEM, {**REPLICATE, **HOST}, 4),
    "levers": (LEVERS, {}, 1),
    "levers-host": (LEVERS, HOST, 1),
    "levers-tp-fsdp": (LEVERS, TP, 4),
    "pp": (SMALL, {**PP, "job.custom_config_module": "tests.titan.plain_split"}, 2),
    "ep": ({**MODELS["qwen-moe"], **SMALL}, EP, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_and_its_resume_match_the_cpus(train, on_gpus, layout):
    model, how, nproc = LAYOUTS[layout]
    # On a GPU, TorchTitan's experts and Muon's orthogonalization always compute in bf16.
    tolerance = 0.05 if layout == "ep" else 0.02 if model is LEVERS else 1e-3
    run = succeeded(on_gpus(model, how, nproc))
    run.assert_close_to(train.once(model), rel=tolerance)
    for step in (2, 3, 4):
        shutil.rmtree(run.checkpoint(step))
    resumed = succeeded(on_gpus(model, how, nproc))
    assert "Training starts at step 2" in resumed.log
    resumed.assert_close_to(train.once(model), rel=tolerance)


@pytest.mark.parametrize("model", [STEM, LEVERS], ids=["stem", "levers"])
def test_a_compiled_bf16_run_stays_near_the_cpus(train, on_gpus, model):
    run = succeeded(on_gpus(model, FAST, min(2, torch.cuda.device_count())))
    run.assert_close_to(train.once(model), rel=0.05)


@pytest.mark.parametrize("entry", [OURS, STOCK])
def test_the_switch_waits_until_its_checkpoint_is_copied(train, on_gpus, entry):
    how = {**FAULTS, "superposition.redraw": True, "checkpoint.enable": True}
    how["checkpoint.async_mode"] = "async_with_pinned_mem"
    run = succeeded(on_gpus(STEM, how, 1, entry, env={"SLOW_STAGING": "1"}))
    saved, before_redrawing = run.state(2), train.once(STEM).state(2)
    for name in ("output.weight", "optimizer.state.output.weight.exp_avg"):
        assert (saved[name] - before_redrawing[name]).norm() < 1e-2 * before_redrawing[name].norm()


def test_a_kernel_that_is_wrong_stops_the_run_before_step_1(on_gpus):
    run = on_gpus(STEM, FAULTS, 1, env={"WRONG_KERNEL": "1"})
    assert run.code and "error: The STEM table update kernel gives wrong results" in run.log and not run.lines


def test_a_node_with_fewer_ranks_than_gpus_uses_only_its_own(train, tmp_path):
    """With one rank a node, NCCL's guess for rank 1 is GPU 1, while that rank trains on its node's GPU 0."""
    needs_gpus(2)
    nodes = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    args = ["-m", OURS, *train.args(tmp_path, {**SMALL, **FAULTS})]
    agents = [
        subprocess.Popen(
            [*TORCHRUN, *nodes, f"--node-rank={node}", *args],
            cwd=ROOT,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": visible, "ONLY_GPU": "0"},
        )
        for node, visible in enumerate(("0,1", "1,0"))
    ]
    assert [agent.wait(300) for agent in agents] == [0, 0]
    assert Result(tmp_path).column("step") == [1, 2, 3, 4]
