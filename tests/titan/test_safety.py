"""Signals, kills, full disks and bad gradients lose no work."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.runs import ONE_HOST, OURS, ROOT, STOCK, TORCHRUN, Result, free_port, wait_until
from tests.titan.test_resume import assert_same_state

FAULTS = {"job.custom_config_module": "tests.titan.faults"}
LONG = {"stem.layers": "1/2", "training.steps": 24, "superposition.steps": 9, "validation.freq": 5}
ENDLESS = {"training.steps": 100_000, "validation.freq": 100_000}


def test_the_switch_hook_runs_once_on_each_rank_between_the_phases(train, tmp_path):
    env = {"RECORD_CALLS": str(tmp_path / "calls")}
    run = train(FAULTS, nproc=2, env=env)
    train({**FAULTS, "training.steps": 7}, nproc=2, env=env, folder=run.folder)
    assert sorted(map(json.loads, (tmp_path / "calls").read_text().splitlines())) == [[0, 3, 3], [1, 3, 3]]


@pytest.mark.parametrize(("how", "entry"), [("one rank", OURS), ("stop file", STOCK)])
def test_a_stop_request_saves_one_step_on_all_ranks(train, how, entry):
    settings = {
        **LONG,
        "checkpoint.enable": True,
        "checkpoint.async_mode": "async" if how == "stop file" else "disabled",
    }
    job = train.start(settings, nproc=2, entry=entry)
    wait_until(lambda: Result(job.folder).lines)
    if how == "stop file":
        (job.folder / "STOP").touch()
    else:
        job.signal(signal.SIGTERM, ranks=slice(1, 2))
    stopped = job.wait()
    assert stopped.code == 0 and stopped.saved[-1] == stopped.column("step")[-1] < 24
    assert train(LONG, nproc=2, folder=job.folder).curves == train.once(LONG, nproc=2).curves


def test_a_signal_before_the_first_step_ends_the_run_cleanly(train):
    job = train.start(LONG, nproc=2)
    wait_until(lambda: job.log.exists() and "Starting job" in job.log.read_text())
    job.signal(signal.SIGTERM, ranks=slice(0, 1))
    stopped = job.wait()
    assert stopped.code == 0 and "Stopped on request after step 0" in stopped.log


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        pytest.param("torchrun", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("torchrun", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("tst train", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("tst train", signal.SIGHUP, marks=pytest.mark.slow),  # a closed terminal
        ("tst train", signal.SIGKILL),
    ],
)
def test_the_ranks_save_and_end_with_their_launcher(train, tmp_path, launcher, number):
    args = train.args(tmp_path, ENDLESS)
    command = {
        "torchrun": [*TORCHRUN, *ONE_HOST, "--nproc-per-node=2", "-m", OURS, *args],
        "tst train": [sys.executable, "-m", "torchtitan_tst", "train", args[1], "--nproc", "2", *args[2:]],
    }[launcher]
    run = Result(tmp_path)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: len(run.lines) > 4)
        finally:
            process.send_signal(number)
    wait_until(lambda: subprocess.run(["pgrep", "-f", str(tmp_path)], stdout=subprocess.DEVNULL).returncode)
    assert run.saved == [3, run.column("step")[-1]]
    assert process.returncode == 0 or launcher == "torchrun" or number == signal.SIGKILL


@pytest.mark.slow
def test_two_torchrun_agents_train_as_two_nodes(train, tmp_path):
    nodes = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    args = ["-m", STOCK, *train.args(tmp_path, {"stem.layers": "1/2"})]
    agents = [subprocess.Popen([*TORCHRUN, *nodes, f"--node-rank={n}", *args]) for n in (0, 1)]
    assert [agent.wait(300) for agent in agents] == [0, 0]
    Result(tmp_path).assert_close_to(train.once({"stem.layers": "1/2"}))


@pytest.mark.parametrize("entry", [OURS, STOCK])
def test_a_bad_gradient_stops_the_run_and_is_never_saved(train, tmp_path, entry):
    settings = {**FAULTS, "checkpoint.enable": True, "checkpoint.interval": 1, "checkpoint.keep_latest_k": 2}
    message = train.error(settings, nproc=2, folder=tmp_path, entry=entry, env={"NAN_GRADIENT": "1"})
    assert "not finite at step 4" in message and "latest checkpoint is step 3" in message
    run = Result(tmp_path)
    assert run.saved == [2, 3] and all(tensor.isfinite().all() for tensor in run.state(3).values())


def test_a_full_disk_leaves_the_previous_checkpoint_in_use(train, tmp_path):
    settings = {**FAULTS, "checkpoint.interval": 2}
    message = train.error(settings, nproc=2, folder=tmp_path, env={"FULL_DISK": "1"})
    assert "quota is full" in message and "latest checkpoint is step 3" in message
    assert Result(tmp_path).saved == [2, 3]
    resumed = train(settings, nproc=2, folder=tmp_path)
    assert "which an interrupted save had left" in resumed.log
    assert "Training starts at step 4" in resumed.log and resumed.curves == train.once(nproc=2).curves


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_purging_keeps_the_switch_and_counts_only_whole_checkpoints(train, tmp_path, mode):
    (tmp_path / "checkpoint/step-99").mkdir(parents=True)
    (tmp_path / "checkpoint/step-99/notes.txt").touch()
    keep = {"checkpoint.interval": 1, "checkpoint.keep_latest_k": 2, "checkpoint.async_mode": mode}
    saved = train({**keep, "training.steps": 9}, folder=tmp_path).saved
    assert saved[0] == 3 and saved[-3:] == [7, 8, 9] and 5 not in saved


@pytest.mark.parametrize("entry", [OURS, STOCK])
def test_a_kill_during_the_first_save_does_not_skip_the_initial_weights(train, tmp_path, entry):
    settings = {"checkpoint.enable": True, "checkpoint.initial_load_path": train.once().checkpoint(6)}
    (tmp_path / "checkpoint/step-3").mkdir(parents=True)
    (tmp_path / "checkpoint/step-3/__0_0.distcp").write_bytes(b"half")
    assert train(settings, folder=tmp_path, entry=entry).curves == train.once(settings).curves


def test_a_linked_checkpoint_folder_never_means_random_weights(train, tmp_path):
    settings = {"checkpoint.enable": True, "checkpoint.initial_load_path": train.once().checkpoint(6)}
    (tmp_path / "scratch").mkdir()
    (tmp_path / "checkpoint").symlink_to("scratch")
    assert train(settings, folder=tmp_path, entry=STOCK).curves == train.once(settings).curves


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_at_random_moments_change_nothing(train, tmp_path, kills):
    steps = 4 * kills + 4
    settings = {**LONG, "training.steps": steps, "superposition.steps": steps // 3}
    settings |= {"checkpoint.interval": 2, "checkpoint.keep_latest_k": 2}
    rng, run, half_written = random.Random(kills), Result(tmp_path), 0

    def saving():
        latest = max(run.saved or [0])
        return any(int(path.name[5:]) > latest for path in tmp_path.glob("checkpoint/step-*"))

    for kill in range(kills):
        job = train.start(settings, nproc=2, folder=tmp_path)
        wait_until(lambda job=job: job.log.exists() and "step: " in job.log.read_text())
        if kill % 2:
            wait_until(saving)
        else:
            time.sleep(rng.uniform(0, 0.4))
        job.signal(signal.SIGKILL, ranks=rng.choice([slice(None), slice(0, 1), slice(1, 2)]))
        assert job.wait().code != 0
        half_written += saving()
    assert half_written
    finished, unbroken = train(settings, nproc=2, folder=tmp_path), train(settings, nproc=2)
    assert finished.curves == unbroken.curves
    assert_same_state(finished.state(steps), unbroken.state(steps))


@pytest.mark.slow
def test_the_multinode_script(train, tmp_path):
    _, config, *args = train.args(tmp_path)
    env = {**os.environ, "NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    command = [ROOT / "launch/multinode.sh", config, "--nproc", "1", *args]
    nodes = [subprocess.Popen(command, env={**env, "NODE_RANK": rank}) for rank in "01"]
    assert [node.wait(300) for node in nodes] == [0, 0]
    Result(tmp_path).assert_close_to(train.once())


@pytest.mark.parametrize(("entry", "sign"), [(OURS, "nvidia-smi"), (STOCK, "variable")])
def test_gpus_that_torch_cannot_use_are_refused_unless_hidden(train, tmp_path, entry, sign):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA B200\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"} if sign == "nvidia-smi" else {}
    message = train.error(entry=entry, env={**env, "CUDA_VISIBLE_DEVICES": "63"})
    assert "GPU" in message and 'set CUDA_VISIBLE_DEVICES=""' in message
    assert ("has a GPU" in message) or sign == "variable"
    assert train({"training.steps": 4}, entry=entry, env={**env, "CUDA_VISIBLE_DEVICES": ""}).lines
