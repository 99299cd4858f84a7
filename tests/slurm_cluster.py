"""A real SLURM on this machine: two nodes on loopback, with their state in a temporary folder.

Needs root, and Debian's slurm-wlm and munge.
"""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.runs import ROOT, free_port, wait_until

CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
MaxArraySize=2
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=second NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 Gres=gpu:1
# Last, since SLURM takes a lone node named localhost for a node of any name.
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 Gres=gpu:1
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=high Nodes=ALL PriorityTier=2
"""
GRES = "Name=gpu File=/dev/null Flags=no_gpu_env"  # jobs can ask for it, and still train on the CPU
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")
TIMES_OUT = """#!/bin/sh
if [ {always} = True ] || mkdir "$0.failed" 2>/dev/null; then
    echo "error: Socket timed out on send/recv operation" >&2
    exit 1
fi
rmdir "$0.failed"
exec {real} "$@"
"""


@dataclass
class Cluster:
    env: dict

    def __call__(self, *words, **how):
        how = {"env": self.env, "capture_output": True, "text": True} | how
        return subprocess.run(words, **how).stdout.strip()

    def submit(self, folder, *words, env=None):
        """Give `words` to sbatch in `folder`, which gets the job's log."""
        env = {**self.env, "OMP_NUM_THREADS": "1", **(env or {})}
        job = self("sbatch", "--parsable", "--output=%j.log", *words, env=env, cwd=folder, check=True)
        return Job(self, job, folder)

    def timing_out(self, folder, *commands, always=False):
        """An environment in which every other call of these commands fails, as with a busy controller."""
        (folder / "bin").mkdir()
        for name in commands:
            real = shlex.quote(shutil.which(name))
            (folder / "bin" / name).write_text(TIMES_OUT.format(real=real, always=always))
            (folder / "bin" / name).chmod(0o755)
        return {"PATH": f"{folder / 'bin'}:{self.env['PATH']}"}


@dataclass
class Job:
    cluster: Cluster
    name: str
    folder: Path

    def task(self, number):
        return Job(self.cluster, f"{self.name}_{number}", self.folder)

    def __getitem__(self, field):
        return re.search(rf"\s{field}=(\S+)", self.cluster("scontrol", "show", "job", self.name))[1]

    @property
    def log(self):
        return "".join(path.read_text() for path in self.folder.glob("*.log"))

    def wait_until(self, condition):
        wait_until(lambda: time.sleep(0.3) or condition() or self["JobState"] in ENDED, 400)
        assert condition(), self.log[-6000:]

    def assert_ends(self, state, restarts=0):
        self.wait_until(lambda: self["JobState"] in ENDED)
        assert (self["JobState"], int(self["Restarts"])) == (state, restarts), self.log[-6000:]

    def warn(self):
        """Send what --signal sends before the time limit."""
        self.cluster("scancel", "--batch", "--signal=USR1", self.name, check=True)

    def preempt(self):
        where = f"--nodelist={self['BatchHost']}"
        self.cluster.submit(self.folder, "--partition=high", "--exclusive", where, "--wrap=true")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    ports = [free_port() for _ in range(3)]
    (folder / "slurm.conf").write_text(CONF.format(host=socket.gethostname(), folder=folder, ports=ports))
    (folder / "gres.conf").write_text(GRES)
    (folder / "munge.key").write_bytes(os.urandom(128))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "PATH": path, "PYTHONPATH": str(ROOT)}
    munge = [
        f"--{name}={folder}/munge.{name.split('-')[0]}"
        for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    nodes = (["slurmd", "-D", "-N", name] for name in ("localhost", "second"))
    with ExitStack() as stack:
        for daemon in (["munged", "--foreground", "--force", *munge], ["slurmctld", "-D"], *nodes):
            stack.callback(stack.enter_context(subprocess.Popen(daemon, env=env)).terminate)
            wait_until((folder / "munge.socket").exists)
        wait_until(lambda: Cluster(env)("sinfo", "-h", "--partition=low", "--format=%D %t") == "2 idle", 30)
        yield Cluster(env)


@pytest.fixture
def slurm(cluster):
    """The cluster, which each test leaves empty."""
    yield cluster
    cluster("scancel", "--me")
    wait_until(lambda: not cluster("squeue", "--noheader"))
