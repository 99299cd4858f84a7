"""A sweep as a SLURM array. A task trains, in turn, the runs that branch from one another."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path

from torchtitan_tst.files import write_whole
from torchtitan_tst.studies.sweep.queue import Job, Queue

VERSION = 1
SCRIPT = """\
#!/usr/bin/env bash
# Written by `tst sweep --slurm`. Flags given to sbatch replace those below.
#SBATCH --job-name=tst-sweep
#SBATCH --array=0-{last}
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -euo pipefail
cd {folder}
exec {python} -m torchtitan_tst.studies.slurm {plan} "$SLURM_ARRAY_TASK_ID"
"""


def chains(jobs: list[Job]) -> list[list[Job]]:
    """The unfinished runs, each with its parent if that is unfinished too: tasks cannot wait for tasks."""
    found: list[list[Job]] = []
    chain_of: dict[str, list[Job]] = {}
    for job in jobs:
        if not job.is_finished():
            if job.has_origin() or job.parent not in chain_of:
                found.append(chain := [])
            else:
                chain = chain_of[job.parent]
            chain.append(job)
            chain_of[job.path.name] = chain
    return found


def write_array(tasks: list[list[Job]], nproc: int, out: Path) -> Path:
    """The script's name comes from its content, so an array that is still queued keeps its own plan."""
    plan = {"version": VERSION, "nproc": nproc, "tasks": [list(map(asdict, task)) for task in tasks]}
    content = json.dumps(plan, indent=1).encode()
    path = out / "slurm" / f"array-{sha256(content + os.getcwdb()).hexdigest()[:8]}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
    words = {"folder": os.getcwd(), "python": sys.executable, "plan": str(path)}
    text = SCRIPT.format(last=len(tasks) - 1, **{name: shlex.quote(word) for name, word in words.items()})
    if not (script := path.with_suffix(".sbatch")).exists():  # its owner may have edited it
        write_whole(script, text.encode())
    return script


def run_task(path: Path, task: int) -> int:
    """Train one array task's runs, and requeue it if SLURM stops it early. Return 1 if any is unfinished, else 0."""
    plan = json.loads(path.read_bytes())
    if plan["version"] > VERSION:
        sys.exit(f"{path} was written by a newer torchtitan-tst. Upgrade it.")
    queue = Queue([Job(**job) for job in plan["tasks"][task]], 1, plan["nproc"])
    left = queue.run()
    if left and queue.stopping and "SLURM_ARRAY_JOB_ID" in os.environ:
        name = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
        state = subprocess.check_output(["squeue", "--noheader", "--jobs", name, "--format=%T"], text=True)
        if state.strip() == "RUNNING":  # scancel sends a signal too, but its job is no longer running
            subprocess.run(["scontrol", "requeue", name], check=True)
    return int(bool(left))


if __name__ == "__main__":
    sys.exit(run_task(Path(sys.argv[1]), int(sys.argv[2])))
