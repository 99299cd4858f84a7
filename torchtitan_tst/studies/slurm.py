"""A sweep as a SLURM array. A task trains, in turn, the runs that branch from one another."""

import json
import os
import shlex
import sys
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path

from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.files import write_whole
from torchtitan_tst.runs import slurm
from torchtitan_tst.runs.batch_job import BatchJob
from torchtitan_tst.runs.ending import ENDING_FILE, Ending
from torchtitan_tst.studies.sweep.queue import Job, Queue

VERSION = 1
CORES_PER_RANK = 4  # which a GPU node of any common kind has for each GPU
MODULE = "torchtitan_tst.studies.slurm"  # stored scripts name it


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


def share_out(tasks: list[list[Job]], max_tasks: int) -> list[list[Job]]:
    """At most `max_tasks` tasks, each of whole chains. The longest chain goes to the task with the fewest steps."""
    if len(tasks) <= max_tasks:
        return tasks

    def steps(task: list[Job]) -> int:
        return sum(job.steps - job.start for job in task)

    merged: list[list[Job]] = [[] for _ in range(max(max_tasks, 1))]  # 0 means that arrays are turned off
    for chain in sorted(tasks, key=steps, reverse=True):
        min(merged, key=steps).extend(chain)
    return merged


def write_array(tasks: list[list[Job]], nproc: int, out: Path) -> Path:
    """The script's name comes from its content, so an array that is still queued keeps its own plan."""
    plan = {"version": VERSION, "nproc": nproc, "tasks": [list(map(asdict, task)) for task in tasks]}
    content = json.dumps(plan, indent=1).encode()
    digest = sha256(content + _script(len(tasks), nproc, out)).hexdigest()
    path = out / "slurm" / f"array-{digest[:8]}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
    if not (script := path.with_suffix(".sbatch")).exists():  # its owner may have edited it
        write_whole(script, _script(len(tasks), nproc, path))
    return script


def _script(tasks: int, nproc: int, plan: Path) -> bytes:
    """The package's batch script, asking for part of one node in place of whole nodes, and running the plan."""
    shebang, *lines, _ = slurm.SCRIPT.read_text().splitlines()
    replaced = ("# ", "#SBATCH --job-name", "#SBATCH --exclusive", "#SBATCH --mem")
    task = '"$SLURM_ARRAY_TASK_ID"' if tasks > 1 else "0"
    script = [
        shebang,
        "# Written by `tst sweep --slurm`. Flags given to sbatch replace those below.",
        "#SBATCH --job-name=tst-sweep",
        *([f"#SBATCH --array=0-{tasks - 1}"] if tasks > 1 else []),
        "#SBATCH --nodes=1",
        f"#SBATCH --cpus-per-task={CORES_PER_RANK * nproc}",
        *(line for line in lines if not line.startswith(replaced)),
        shlex.join(["cd", os.getcwd()]),
        shlex.join(["exec", sys.executable, "-m", MODULE, str(plan)]) + f" {task}",
    ]
    return os.fsencode("\n".join(script) + "\n")


def run_task(path: Path, task: int) -> int:
    """Train one array task's runs. Returns 1 if any is left to train, else 0.

    A batch script calls this, and it calls itself again as a job step, which is what SLURM warns of a preemption.
    """
    plan = json.loads(path.read_bytes())
    refuse_newer_format(path, plan["version"], VERSION)
    if slurm.in_job() and ENDING_FILE not in os.environ:  # which `BatchJob` names for its step
        code, _ = BatchJob().run([sys.executable, "-m", MODULE, str(path), str(task)])
        return code
    jobs = [Job(**job) for job in plan["tasks"][task]]
    before, queue = _progress(jobs), Queue(jobs, 1, plan["nproc"])
    left = queue.run()
    # A requeued task would go on with a run that the user has stopped.
    interrupted = bool(queue.interrupted or queue.waiting) and not queue.stopped_singly
    Ending(finished=not left, interrupted=interrupted, advanced=_progress(jobs) != before).tell_launcher()
    return int(bool(left))


def _progress(jobs: list[Job]) -> list[tuple[int, bool]]:
    return [(max(job.run_folder.saved_steps(), default=0), job.is_finished()) for job in jobs]


if __name__ == "__main__":
    try:
        sys.exit(run_task(Path(sys.argv[1]), int(sys.argv[2])))
    except UsageError as error:
        sys.exit(f"error: {error}")
