"""`tst train run.toml [--nproc N] [--section.key value ...]`"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.evaluation import after_training
from torchtitan_tst.runs.launch import ONE_MACHINE, launch


@dataclass
class Train:
    """Train with torchrun. Further --section.key value flags replace the file's settings."""

    config: tyro.conf.Positional[Path]
    """The run's TOML file."""

    nproc: int | None = None
    """Ranks to start on this machine. Unset: one for each GPU, or one on the CPU."""

    nnodes: int = 1
    """Machines in the run. Give the command on each."""

    node_rank: int | None = None
    """This machine's number, from 0. Unset: srun's number for it, or 0."""

    master: str | None = None
    """HOST:PORT on machine 0, where the machines meet."""

    score: bool = True
    """Carry out [evaluation] when the run has finished. Machine 0 does it, after all ranks have exited."""


def main(args: list[str]) -> None:
    """Launch this machine's ranks with the config and its overrides, and exit with the launch's status."""
    options, overrides = parse(Train, args=args, prog="tst train", return_unknown_args=True)
    if not options.config.is_file():
        raise UsageError(f"There is no config file {options.config}.")
    if options.nproc is not None and options.nproc < 1:
        raise UsageError("--nproc must be at least 1.")
    if options.node_rank is None:
        options.node_rank = int(os.environ.get("SLURM_NODEID", 0)) if options.nnodes > 1 else 0
    if not 0 <= options.node_rank < options.nnodes or (options.nnodes > 1 and not options.master):
        raise UsageError("Several machines need --master HOST:PORT, and each a --node-rank below --nnodes.")
    machines = (
        f"--nnodes={options.nnodes}",
        f"--node-rank={options.node_rank}",
        f"--rdzv-endpoint={options.master}",
    )
    run = [f"--job.config_file={options.config}", *overrides]
    try:
        with launch(run, options.nproc, machines if options.master else ONE_MACHINE) as process:
            pass
    except UsageError as error:
        sys.exit(f"error: {error}")  # as a rank says it under plain torchrun
    if options.score and process.ending and (command := process.ending.scoring):
        if process.asked_to_stop:
            after_training.say_unscored(command, "it was asked to stop")
        else:
            after_training.score(command)
    sys.exit(process.returncode)
