"""`tst slurm --script > slurm.sbatch`, and the `tst slurm run.toml [flags]` that this script runs."""

import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.evaluation import after_training
from torchtitan_tst.runs import slurm
from torchtitan_tst.runs.batch_job import BatchJob


@dataclass
class Slurm:
    """Train on all nodes of this batch job, and requeue it until the run is done. Takes `tst train`'s flags."""

    config: tyro.conf.Positional[Path | None] = None
    """The run's TOML file."""

    script: bool = False
    """Print the batch script to give to sbatch, and train nothing."""

    score: bool = True
    """Carry out [evaluation] when the run has finished, after giving back all nodes but one."""


def main(args: list[str]) -> None:
    """Print the batch script, or act as its body."""
    options, flags = parse(Slurm, args=args, prog="tst slurm", return_unknown_args=True)
    if options.script:
        print(slurm.SCRIPT.read_text(), end="")
        return
    is_one_of_several = (
        int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    )  # each would start the run on all nodes
    if options.config is None or not slurm.in_job() or is_one_of_several:
        raise UsageError(
            "Write the batch script with `tst slurm --script > slurm.sbatch`, and then submit "
            "`sbatch slurm.sbatch run.toml`."
        )
    job = BatchJob()
    train = [sys.executable, "-m", "torchtitan_tst", "train", str(options.config), *flags, "--no-score"]
    if slurm.node_count() > 1:
        train += [f"--nnodes={slurm.node_count()}", f"--master={slurm.meeting_point()}"]
    code, ending = job.run(train)
    if options.score and ending and ending.scoring:
        _score(job, ending.scoring)
    sys.exit(code)


def _score(job: BatchJob, command: list[str]) -> None:
    # Scoring has nothing to save, so it goes on after a warning.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if job.cancelled:
        after_training.say_unscored(command, "the job was cancelled")
    elif not slurm.release_other_nodes():
        after_training.say_unscored(command, "SLURM would not take back the job's other nodes")
    else:
        after_training.score(command, job.seconds_left())
