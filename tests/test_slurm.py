"""Runs and sweeps on a real SLURM. The tiny run has 6 steps, and `tests/pause.py` holds it after step 3."""

import json
import shlex
import sys
import time

import pytest

from tests.lifecycle.test_scoring import BROKEN, QUESTION, scored_on
from tests.runs import ROOT, Result, flags
from tests.slurm_cluster import Job, cluster, slurm  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.slurm

SCRIPT = ROOT / "launch/slurm.sbatch"
RUN = "a run; with $(odd) text"
PAUSE = {"job.custom_config_module": "tests.pause"}
SLOW_PYTHON = """
import os, time
if "SLURM_STEP_ID" in os.environ and not os.path.exists("paused"):
    open("paused", "w").close()
    time.sleep(100)
"""
FIRST_RELEASE_SCRIPT = """\
#!/usr/bin/env bash
#SBATCH --job-name=tst-sweep
#SBATCH --array=0-0
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -euo pipefail
cd {folder}
exec {python} -m torchtitan_tst.studies.slurm {plan} "$SLURM_ARRAY_TASK_ID"
"""


@pytest.fixture
def run(tmp_path):
    return Result(tmp_path / RUN)


@pytest.fixture
def submit(slurm, tiny_config, tmp_path):
    def submit(settings, *sbatch, env=None):
        args = flags({"job.dump_folder": RUN, **settings})
        return slurm.submit(tmp_path, *sbatch, SCRIPT, tiny_config, *args, env=env)

    return submit


@pytest.fixture
def paused(submit, tmp_path):
    def paused(settings=None, *sbatch, env=None):
        job = submit(PAUSE | (settings or {}), *sbatch, env=env)
        job.wait_until((tmp_path / "paused").exists)
        return job

    return paused


@pytest.fixture
def sweep(slurm, tiny_config, tmp_path):
    """Writes a sweep's array, and returns the arguments of the printed sbatch command."""

    def sweep(text, out="runs"):
        (tmp_path / "sweep.toml").write_text(
            f"config = {json.dumps(str(tiny_config))}\nbaseline = false\n{text}"
        )
        command = ["tst", "sweep", "sweep.toml", "--out", out, "--slurm", "--nproc=1", *flags(PAUSE)]
        shown = slurm(*command, cwd=tmp_path, check=True)
        return shlex.split(shown.partition("  sbatch ")[2].partition("\nCompare the runs")[0])

    return sweep


@pytest.mark.parametrize("event", ["warn", "preempt"])
def test_a_run_is_requeued_though_every_other_call_times_out(slurm, paused, run, train, tmp_path, event):
    job = paused(env=slurm.timing_out(tmp_path, "squeue", "scontrol", "srun") | {"SQUEUE_PARTITION": "high"})
    getattr(job, event)()
    job.assert_ends("COMPLETED", restarts=1)
    assert run.saved == [3, 4, 6] and run.curves == train.once().curves
    assert all(f"`{name}" in job.log for name in ("squeue", "scontrol requeue"))


def test_a_job_that_is_preempted_while_it_starts_is_requeued(paused, run):
    job = paused(env={"PAUSE": "start"})
    job.preempt()
    job.assert_ends("COMPLETED", restarts=1)
    assert run.saved == [3, 6]


def test_a_job_whose_step_the_preemption_kills_is_requeued(submit, run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_PYTHON)
    job = submit({}, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    job.wait_until((tmp_path / "paused").exists)
    job.preempt()
    job.assert_ends("COMPLETED", restarts=1)
    assert run.saved == [3, 6]


def test_a_run_that_finishes_after_the_warning_is_done_even_without_squeue(slurm, paused, run, tmp_path):
    job = paused({"training.steps": 4}, env=slurm.timing_out(tmp_path, "squeue", always=True))
    job.warn()
    job.assert_ends("COMPLETED")
    assert run.saved == [3, 4]


def test_a_run_that_fails_after_the_warning_is_not_requeued(paused):
    job = paused(env={"PAUSE": "fail"})
    job.warn()
    job.assert_ends("FAILED")
    assert "a crash after the warning" in job.log


def test_a_refused_config_fails_with_one_line(submit):
    job = submit({"superposition.bag_size": 0})
    job.assert_ends("FAILED")
    assert job.log.count("error: superposition.bag_size") == 1


def test_a_job_shorter_than_the_warnings_lead_trains_for_half_its_time(submit, run):
    job = submit(PAUSE, "--time=3")  # SLURM warns it within 30 seconds
    job.wait_until(lambda: job["JobState"] == "RUNNING")
    began = time.monotonic()
    job.wait_until(lambda: "time is nearly up" in job.log)
    assert 80 < time.monotonic() - began < 110
    job.assert_ends("COMPLETED", restarts=1)
    assert run.saved == [3, 4, 6]


@pytest.mark.parametrize(
    ("settings", "env"),
    [({}, {"PAUSE": "start"}), ({"checkpoint.enable": False}, {})],
    ids=["slow", "unsaved"],
)
def test_a_job_that_saved_nothing_new_is_not_requeued(paused, run, settings, env):
    job = paused(settings, env=env)
    job.warn()
    job.assert_ends("FAILED")
    assert "saved no new step" in job.log and not run.saved


def test_a_job_that_may_not_be_requeued_says_how_to_go_on(paused, submit, run):
    job = paused({}, "--no-requeue")
    job.warn()
    job.assert_ends("FAILED")
    assert "Submit it again" in job.log and run.saved == [3, 4]
    submit(PAUSE).assert_ends("COMPLETED")
    assert run.saved == [3, 4, 6]


@pytest.mark.parametrize(
    ("how", "state"),
    [([], "CANCELLED"), (["--signal=TERM"], "COMPLETED"), (["--full", "--signal=TERM"], "COMPLETED")],
    ids=["job", "steps", "script"],
)
def test_scancel_saves_and_never_requeues(slurm, paused, run, how, state):
    job = paused()
    slurm("scancel", *how, job.name)
    job.assert_ends(state)
    assert run.saved == [3, 4]


def test_scancel_just_before_the_requeue_wins(slurm, paused, tmp_path):
    env = slurm.timing_out(tmp_path, "scontrol")
    (tmp_path / "bin/scontrol").write_text(
        '#!/bin/sh\ntrap "" TERM\nscancel "$SLURM_JOB_ID"\nPATH="${PATH#*:}" scontrol "$@" && touch asked'
    )
    job = paused(env=env)
    job.warn()
    job.assert_ends("CANCELLED")
    assert (tmp_path / "asked").exists()


def test_a_users_stop_file_wins_over_the_warning(paused, run):
    job = paused()
    (run.folder / "STOP").touch()
    job.warn()
    job.assert_ends("COMPLETED")
    assert run.saved == [3, 4] and not (run.folder / "STOP").exists()


def test_one_task_of_an_array_stops_and_requeues_only_itself(slurm, tiny_config, tmp_path):
    script = slurm("tst", "slurm", "--script").replace("exec tst", 'cd "$SLURM_ARRAY_TASK_ID"\nexec tst')
    (tmp_path / "mine.sbatch").write_text(script)
    for task in "01":
        (tmp_path / task).mkdir()
    args = flags({"job.dump_folder": "run", **PAUSE})
    array = slurm.submit(tmp_path, "--array=0-1", "mine.sbatch", tiny_config, *args)
    other, last = array.task(0), array.task(1)  # the last task to start has the array's own id
    last.wait_until(lambda: len(list(tmp_path.glob("*/paused"))) == 2)
    assert slurm("squeue", "--noheader", "--jobs", last.name, "--format=%A") == array.name
    last.warn()
    last.assert_ends("COMPLETED", restarts=1)
    assert (other["JobState"], other["Restarts"], Result(tmp_path / "0/run").saved) == ("RUNNING", "0", [3])


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_a_job_submitted_from_another_jobs_step_requeues_itself(slurm, sweep, tiny_config, tmp_path, kind):
    args = sweep("") if kind == "sweep" else [SCRIPT, tiny_config, *flags({"job.dump_folder": RUN, **PAUSE})]
    sbatch = shlex.join(map(str, ["srun", "sbatch", "--parsable", "--output=%j.log", *args]))
    parent = slurm.submit(tmp_path, "--array=1", "--wrap", f"{sbatch} > submitted").task(1)
    parent.assert_ends("COMPLETED")
    job = Job(slurm, (tmp_path / "submitted").read_text().strip(), tmp_path)
    job.wait_until((tmp_path / "paused").exists)
    job.warn()
    job.assert_ends("COMPLETED", restarts=1)
    assert [Result(path.parent).saved for path in tmp_path.glob("**/checkpoint")] == [[3, 4, 6]]


def test_two_nodes_train_and_one_is_given_back_before_scoring(slurm, submit, run, train, tmp_path):
    job = submit(scored_on(tmp_path, QUESTION), "--nodes=2", env=slurm.timing_out(tmp_path, "scontrol"))
    job.wait_until(lambda: "Scoring it" in job.log)
    assert (job["JobState"], job["NodeList"]) == ("RUNNING", "localhost")
    job.warn()
    job.assert_ends("COMPLETED")
    assert (run.folder / "eval/step-6.json").is_file()
    run.assert_close_to(train.once())
    assert {path.name for path in tmp_path.iterdir()} == {RUN, "bin", "evals", f"{job.name}.log"}


def test_a_run_whose_scoring_fails_has_still_completed(submit, run, tmp_path):
    job = submit(scored_on(tmp_path, BROKEN))
    job.assert_ends("COMPLETED")
    assert "it has no scores" in job.log and f"tst eval {shlex.quote(str(run.folder))}" in job.log


def test_no_score_leaves_the_scoring_for_later(slurm, tiny_config, run, tmp_path):
    args = flags({"job.dump_folder": RUN, **scored_on(tmp_path, QUESTION)})
    slurm.submit(tmp_path, SCRIPT, tiny_config, *args, "--no-score").assert_ends("COMPLETED")
    assert run.saved == [3, 6] and not (run.folder / "eval").exists()


def test_a_sweeps_printed_command_gets_cores_fits_the_cluster_and_survives_preemption(
    slurm, sweep, train, tmp_path
):
    out = tmp_path / "a sweep; it's $(odd)\n#SBATCH --oops"
    array = slurm.submit(
        tmp_path, "--nodelist=localhost", *sweep("seeds = [0, 1, 2]", out)
    )  # MaxArraySize is 2
    first = array.task(0)
    first.wait_until((tmp_path / "paused").exists)
    assert first["NumCPUs"] == "4"
    first.preempt()
    first.assert_ends("COMPLETED", restarts=1)
    array.task(1).assert_ends("COMPLETED")
    runs = [Result(path) for path in out.glob("run-*")]
    assert sorted(run.saved for run in runs) == [[3, 4, 6], [3, 6], [3, 6]]
    assert train.once().curves in [run.curves for run in runs]


def test_a_stored_sweep_script_still_saves_and_requeues(slurm, sweep, train, tmp_path):
    plan = sweep("[grid]\nsuperposition.steps = [3, 5]")[-1].replace(".sbatch", ".json")
    (tmp_path / "old.sbatch").write_text(
        FIRST_RELEASE_SCRIPT.format(folder=tmp_path, python=sys.executable, plan=plan)
    )
    job = slurm.submit(tmp_path, "old.sbatch").task(0)
    job.wait_until((tmp_path / "paused").exists)
    job.warn()
    job.assert_ends("COMPLETED", restarts=1)
    (branch,) = map(Result, tmp_path.glob("runs/run-steps=5*"))
    assert branch.curves == train({"superposition.steps": 5}).curves[3:]


@pytest.mark.parametrize("cause", ["fail", "stop file"])
def test_a_sweeps_task_is_not_requeued_for_a_run_that_failed_or_was_stopped(slurm, sweep, tmp_path, cause):
    job = slurm.submit(tmp_path, *sweep(""), env={"PAUSE": cause})
    job.wait_until((tmp_path / "paused").exists)
    if cause == "stop file":
        (next(tmp_path.glob("runs/run-*")) / "STOP").touch()
    job.warn()
    job.assert_ends("FAILED")
    assert ("] Failed run-" if cause == "fail" else "] Stopped run-") in job.log


def test_doctor_and_tune_use_the_allocation(slurm, tiny_config, tmp_path):
    script = f"tst doctor --nproc 2 && tst tune {tiny_config} --out tuned.toml --nproc 2 --minutes 0.7"
    job = slurm.submit(tmp_path, "--exclusive", "--wrap", script)
    steps = ["squeue", "--noheader", "--steps", "--jobs", job.name, "--format=%i"]
    job.wait_until(lambda: slurm(*steps).count(f"{job.name}.") > 1)
    job.assert_ends("COMPLETED")
    assert "All checks passed" in job.log and "On 2 × CPU" in job.log and (tmp_path / "tuned.toml").is_file()
