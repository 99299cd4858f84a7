"""launch/slurm.sbatch on a real SLURM: one node, on loopback, with its state in a temporary folder.

Needs root, and Debian's slurm-wlm and munge.
"""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.runs import ROOT, Result, flags, free_port, wait_until

pytestmark = pytest.mark.slurm

CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=localhost Default=YES PriorityTier=1 GraceTime=120
PartitionName=high Nodes=localhost PriorityTier=2
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    ports = free_port(), free_port()
    (folder / "slurm.conf").write_text(CONF.format(host=socket.gethostname(), folder=folder, ports=ports))
    (folder / "munge.key").write_bytes(os.urandom(128))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}
    munge = [
        f"--{name}={folder}/munge.{name.split('-')[0]}"
        for name in ("socket", "key-file", "pid-file", "seed-file")
    ]

    def command(*words):
        return subprocess.run(words, env=env, cwd=folder, capture_output=True, text=True).stdout.strip()

    with ExitStack() as stack:
        for daemon in (["munged", "--foreground", "--force", *munge], ["slurmctld", "-D"], ["slurmd", "-D"]):
            stack.callback(stack.enter_context(subprocess.Popen(daemon, env=env)).terminate)
            wait_until((folder / "munge.socket").exists)
        wait_until(lambda: "idle" in command("sinfo"))
        yield command
        command("scancel", "--signal=KILL", "--full", "--me")


def submit(slurm, config, folder, settings):
    args = ["--nproc", "2", *flags({"job.dump_folder": folder, **settings})]
    job = slurm("sbatch", "--parsable", f"--output={folder}.log", ROOT / "launch/slurm.sbatch", config, *args)
    return job, lambda: slurm("squeue", "--noheader", "--states=all", "--jobs", job, "--format=%T")


def test_submit_signal_requeue_and_finish(slurm, train, tmp_path):
    settings = {"training.steps": 150, "stem.layers": "1/2", "validation.freq": 50}
    run = Result(tmp_path / "a run; with $(odd) text")
    job, state = submit(slurm, train.config, run.folder, settings)

    wait_until(lambda: len(run.lines) > 5)
    slurm("scancel", "--batch", "--signal=USR1", job)  # what --signal sends before the time limit
    wait_until(lambda: state() == "PENDING")
    first = run.saved[-1]
    assert first == run.column("step")[-1]

    wait_until(lambda: len(run.lines) > first + 5, 300)
    slurm("sbatch", "--partition=high", "--exclusive", "--wrap", "true")  # preempts the run
    wait_until(lambda: state() == "PENDING")
    assert first < run.saved[-1] == run.column("step")[-1] < 150

    wait_until(lambda: state() == "COMPLETED", 400)
    assert run.curves == train(settings, nproc=2).curves


def test_a_failed_job_is_not_requeued(slurm, train, tmp_path):
    _, state = submit(slurm, train.config, tmp_path / "run", {"superposition.bag_size": 0})
    wait_until(lambda: state() == "FAILED")
    assert (tmp_path / "run.log").read_text().count("error: superposition.bag_size") == 1


def test_a_cancelled_job_saves_and_is_not_requeued(slurm, train, tmp_path):
    run = Result(tmp_path / "run")
    job, state = submit(
        slurm, train.config, run.folder, {"training.steps": 100_000, "validation.freq": 100_000}
    )
    wait_until(lambda: len(run.lines) > 5)
    slurm("scancel", job)
    wait_until(lambda: state() == "CANCELLED")
    assert run.saved[-1] == run.column("step")[-1]


def test_doctor_and_tune_use_the_allocation(slurm, train, tmp_path):
    script = f"tst doctor --nproc 2 && tst tune {train.config} --out tuned.toml --nproc 2 --minutes 0.7"
    job = slurm(
        "sbatch", "--parsable", "--exclusive", f"--chdir={tmp_path}", "--output=log", "--wrap", script
    )
    wait_until(
        lambda: slurm("squeue", "--noheader", "--steps", "--jobs", job, "--format=%i").count(f"{job}.") > 1
    )
    wait_until(lambda: not slurm("squeue", "--noheader", "--jobs", job), 400)
    log = (tmp_path / "log").read_text()
    assert "All checks passed" in log and "On 2 × CPU" in log and (tmp_path / "tuned.toml").is_file(), log
