"""A run that has finished has succeeded, whatever becomes of its scores, and keeps no machine waiting for them."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hub.support import write_split
from tests.runs import TORCHRUN, Result, flags, free_port, wait_until
from tests.test_commands import tst
from torchtitan_tst.cli import eval as eval_command
from torchtitan_tst.evaluation.after_training import scoring_command
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.sections import Evaluation

QUESTION = {"goal": "def", "sol1": "self", "sol2": "else", "label": 0}
BROKEN = {"goal": "with no answers"}


def scored_on(folder, question):
    """The settings of a run that is scored on one question."""
    write_split(folder / "evals/piqa/validation.jsonl.gz", [question])
    return {"evaluation.tasks": "piqa", "evaluation.data_dir": folder / "evals", "evaluation.max_length": 64}


def follow_the_advice(shown, run):
    assert not (run / "eval").exists() and 6 in Result(run).saved
    tst(*shlex.split(shown.partition("To score it:")[2].strip().splitlines()[0])[1:])
    assert json.loads((run / "eval/step-6.json").read_text())["config"]["model_args"]["max_length"] == 64


def test_the_command_carries_every_setting(train, monkeypatch):
    folder = RunFolder(train.once().folder)
    section = Evaluation(["piqa", "tst"], "my evals", limit=3, num_fewshot=0, batch_size=2, max_length=64)
    calls = []
    monkeypatch.setattr(
        "torchtitan_tst.evaluation.evaluate.evaluate", lambda *args, **more: calls.append((*args, more))
    )
    eval_command.main(scoring_command(folder, section, "host", wandb=False)[2:])
    [(model, tasks, loading, options)] = calls
    assert (model, tasks, loading.tables) == (str(folder.path), ["piqa,tst"], "host")
    changed = {"data_dir": Path("my evals").absolute(), "out": None, "wandb": False}
    assert options | {"tasks": section.tasks} == vars(section) | changed
    assert scoring_command(folder, Evaluation(), "device", wandb=False) == []


@pytest.mark.slow
def test_under_torchrun_a_failure_is_a_warning_with_the_command(train, tmp_path):
    run = train(scored_on(tmp_path, BROKEN), nproc=2, folder=tmp_path / "it's a run")
    assert "it has no scores: scoring failed" in run.log
    scored_on(tmp_path, QUESTION)
    follow_the_advice(run.log, run.folder)


@pytest.mark.slow
def test_torchrun_on_several_machines_ends_on_all_and_the_scores_follow(train, tmp_path):
    args = ["-m", "torchtitan_tst.train", *train.args(tmp_path / "run", scored_on(tmp_path, QUESTION))]
    torchrun = [*TORCHRUN, "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    with subprocess.Popen([*torchrun, "--node-rank=1", *args]) as second:
        shown = subprocess.check_output([*torchrun, "--node-rank=0", *args], text=True)
    scores = tmp_path / "run/eval/step-6.json"
    assert second.returncode == 0 and "scores it in the background" in shown and not scores.exists()
    wait_until(lambda: scores.exists() and "piqa" in (tmp_path / "run/scoring.log").read_text(), 300)


@pytest.mark.slow
def test_tst_train_scores_once_the_other_machine_has_exited_and_a_signal_ends_only_that(
    tiny_config, tmp_path
):
    settings = {**scored_on(tmp_path, QUESTION), "job.dump_folder": tmp_path / "run"}
    args = ["train", tiny_config, *flags(settings)]
    command = [
        sys.executable,
        "-m",
        "torchtitan_tst",
        *args,
        "--nnodes=2",
        f"--master=127.0.0.1:{free_port()}",
    ]
    log = tmp_path / "log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as first:
        subprocess.run([*command, "--node-rank=1"], check=True)
        wait_until(lambda: "Scoring it" in log.read_text())
        first.send_signal(signal.SIGTERM)
    assert first.returncode == 0 and "it has no scores: scoring was ended by signal 15" in log.read_text()
    assert "already finished" in tst(*args) and (tmp_path / "run/eval/step-6.json").is_file()


@pytest.mark.slow
def test_a_sweep_names_a_run_without_scores_and_succeeds(tiny_config, tmp_path):
    (tmp_path / "sweep.toml").write_text(f"config = {json.dumps(str(tiny_config))}\nbaseline = false")
    sweep = [
        "sweep",
        tmp_path / "sweep.toml",
        "--out",
        tmp_path / "runs",
        *flags(scored_on(tmp_path, BROKEN)),
    ]
    shown = tst(*sweep)
    assert "Finished, without its scores" in shown and "to score  " in tst(*sweep, "--dry-run")
    scored_on(tmp_path, QUESTION)
    follow_the_advice(shown, *tmp_path.glob("runs/run-*"))
