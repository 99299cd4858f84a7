"""When a batch job stops, and how a sweep becomes an array. tests/test_slurm.py runs both on a real SLURM."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runs import ROOT
from torchtitan_tst.cli import slurm as command
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.batch_job import seconds_until_stop
from torchtitan_tst.runs.slurm import JobStatus, job_name, parse_duration
from torchtitan_tst.studies.slurm import run_task, share_out, write_array
from torchtitan_tst.studies.sweep.queue import Job

DAY = 86_400


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0:59", 59), ("2:03:04", 7384), ("3-00:10:00", 3 * DAY + 600), ("UNLIMITED", math.inf), ("INVALID", 0)],
)
def test_squeues_times(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("limit", "left", "warned", "seconds"),
    [
        (DAY, 620, True, 0),
        (DAY, 1800, True, 0),  # the user's own --signal
        (math.inf, math.inf, True, 0),  # by hand
        (600, 590, True, 290),
        (900, 610, True, 160),
        (DAY, DAY, False, DAY - 60),  # in case the warning gets lost
        (60, 59, False, 29),
        (math.inf, math.inf, False, math.inf),
    ],
)
def test_when_a_job_stops(limit, left, warned, seconds):
    assert seconds_until_stop(JobStatus(limit, left, True, preempted=False), warned=warned) == seconds
    assert seconds_until_stop(JobStatus(limit, left, True, preempted=True), warned=warned) == 0


@pytest.mark.parametrize(("array", "name"), [("17", "17_3"), ("12", "17")])
def test_a_job_names_only_itself(monkeypatch, array, name):
    for variable, value in {"JOB_ID": "17", "ARRAY_JOB_ID": array, "ARRAY_TASK_ID": "3"}.items():
        monkeypatch.setenv(f"SLURM_{variable}", value)
    assert job_name() == name


@given(st.lists(st.lists(st.integers(1, 100), min_size=1, max_size=3), min_size=1), st.integers(0, 6))
def test_an_array_fits_the_cluster_and_keeps_each_chain_whole(lengths, limit):
    chains = [[Job(f"{i}-{j}", steps) for j, steps in enumerate(chain)] for i, chain in enumerate(lengths)]
    tasks = share_out(chains, limit)
    assert len(tasks) == min(len(chains), max(limit, 1)) and sum(map(len, tasks)) == sum(map(len, chains))
    for chain in chains:
        (task,) = (task for task in tasks if chain[0] in task)
        assert task[task.index(chain[0]) :][: len(chain)] == chain
    loads = [sum(job.steps for job in task) for task in tasks]
    assert max(loads) - min(loads) <= max(map(sum, lengths))


def test_a_sweeps_script_is_the_packages_on_part_of_one_node(tmp_path, capsys):
    command.main(["--script"])
    shipped = capsys.readouterr().out
    assert shipped == (ROOT / "launch/slurm.sbatch").read_text()
    swept = write_array([[Job("a", 1)], [Job("b", 1)]], 8, tmp_path).read_text()
    ours, theirs = (
        {line[8:] for line in text.splitlines() if "#SBATCH" in line} for text in (shipped, swept)
    )
    assert ours - theirs == {"--job-name=tst", "--exclusive", "--mem=0"}
    assert theirs - ours == {"--job-name=tst-sweep", "--array=0-1", "--nodes=1", "--cpus-per-task=32"}


def test_the_scripts_body_is_refused_outside_a_job(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)
    with pytest.raises(UsageError, match=r"sbatch slurm\.sbatch run\.toml"):
        command.main(["run.toml"])


def test_a_newer_plan_is_refused(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(UsageError, match="Upgrade"):
        run_task(tmp_path / "plan.json", 0)
