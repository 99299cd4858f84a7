"""SLURM's commands. A busy controller often times out, so each is tried several times."""

import math
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).with_name("slurm.sbatch")
ATTEMPTS = 3
OUTAGE_ATTEMPTS = 40  # with the pauses, five minutes or more: enough for a backup controller to take over
ATTEMPT_SECONDS = 30
MAX_PAUSE_SECONDS = 10
DEFAULT_MAX_ARRAY_SIZE = 1001


@dataclass(frozen=True)
class JobStatus:
    """What SLURM says of a job. Times are in seconds, and infinite if the job has no limit."""

    limit: float
    left: float
    may_requeue: bool
    preempted: bool


def in_job() -> bool:
    """Whether this process belongs to a SLURM job."""
    return "SLURM_JOB_NODELIST" in os.environ


def job_name() -> str:
    """This job's id. One task of an array has the array's own, which names all its tasks, and so is written 17_3.

    An array id that differs may be that of the job which submitted this one: sbatch hands on its caller's variables.
    """
    job = os.environ["SLURM_JOB_ID"]
    if os.environ.get("SLURM_ARRAY_JOB_ID") == job:
        return f"{job}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return job


def forget_submitters_step() -> None:
    """Call it in a batch script. One that was submitted from an srun shell has that shell's step and its cores."""
    if os.environ.pop("SLURM_STEP_ID", None) is not None:
        for name in [name for name in os.environ if name.startswith("SLURM_CPU_BIND")]:
            del os.environ[name]


def node_count() -> int:
    """How many nodes this job has."""
    return int(os.environ["SLURM_JOB_NUM_NODES"])


def job_status(attempts: int = ATTEMPTS) -> JobStatus | None:
    """That of this job, or None if SLURM does not answer."""
    fields = "--Format=TimeLimit,TimeLeft,Requeue,PreemptTime"
    if not (line := ask(["squeue", "--noheader", "--states=all", f"--jobs={job_name()}", fields], attempts)):
        return None
    limit, left, may_requeue, preempt_time = line.split()
    return JobStatus(
        parse_duration(limit), parse_duration(left), may_requeue != "0", preempt_time[0].isdigit()
    )


def parse_duration(text: str) -> float:
    """The seconds in squeue's [DAYS-][HOURS:]MINUTES:SECONDS."""
    if text == "INVALID":  # a negative time: the job has run over
        return 0
    if not text[0].isdigit():  # UNLIMITED or NOT_SET
        return math.inf
    parts = reversed(re.split("[-:]", text))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def requeue() -> bool:
    """Put this job back in the queue. With `Incomplete`, SLURM leaves it alone if it has just been cancelled."""
    return ask(["scontrol", "requeue", "Incomplete", job_name()], OUTAGE_ATTEMPTS) is not None


def release_other_nodes() -> bool:
    """Shrink this job to the node that runs its script. Returns whether it now has only that one."""
    update = ["scontrol", "update", f"JobId={job_name()}", f"NodeList={os.environ['SLURMD_NODENAME']}"]
    with tempfile.TemporaryDirectory() as scratch:  # scontrol leaves two scripts in its working folder
        return node_count() == 1 or ask(update, cwd=scratch) is not None


def meeting_point() -> str:
    """HOST:PORT on this job's first node. Each job, and so each task of an array, has a port of its own."""
    hosts = ask(["scontrol", "show", "hostnames"], OUTAGE_ATTEMPTS)
    if not hosts:
        sys.exit("error: scontrol cannot list this job's nodes.")
    step = int(os.environ.get("SLURM_STEP_ID", 0))
    return f"{hosts.split()[0]}:{20000 + (int(os.environ['SLURM_JOB_ID']) + step) % 10000}"


def srun_on_each_node() -> list[str]:
    """The start of a command that runs once on each node of this job, with all the job's cores there."""
    # A step gets only one core a task unless it asks, and some allocations do not say how many there are.
    cores = [f"--cpus-per-task={count}"] if (count := os.environ.get("SLURM_CPUS_ON_NODE")) else []
    one_a_node = [f"--nodes={node_count()}", f"--ntasks={node_count()}", "--ntasks-per-node=1"]
    return ["srun", *one_a_node, *cores, "--export=ALL", "--kill-on-bad-exit"]


def max_array_tasks() -> int:
    """How many tasks an array may have on this cluster, or by SLURM's default if none answers."""
    config = ask(["scontrol", "show", "config"]) or ""
    limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)
    return min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE)


def ask(command: list[str], attempts: int = ATTEMPTS, cwd: str | None = None) -> str | None:
    """A SLURM command's output, or None if it is not installed or every attempt failed."""
    # A user's defaults for squeue could hide this job, or change how times are written.
    defaults = ("SQUEUE_", "SLURM_TIME_FORMAT")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(defaults)}
    for attempt in range(attempts):
        time.sleep(min(attempt, MAX_PAUSE_SECONDS))
        try:
            return subprocess.check_output(
                command, env=environment, cwd=cwd, text=True, timeout=ATTEMPT_SECONDS
            ).strip()
        except FileNotFoundError:
            break
        except subprocess.SubprocessError:
            print(f"`{' '.join(command)}` failed, on attempt {attempt + 1} of {attempts}.", file=sys.stderr)
    return None
