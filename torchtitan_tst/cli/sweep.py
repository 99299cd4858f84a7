"""`tst sweep sweep.toml --out DIR [--jobs N | --slurm | --dry-run] [--section.key value ...]`"""

import logging
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.slurm import max_array_tasks
from torchtitan_tst.studies import slurm
from torchtitan_tst.studies.sweep.queue import Job, Queue


@dataclass
class Sweep:
    """Train a sweep's runs and their baselines. Further --section.key value flags apply to all of them."""

    file: tyro.conf.Positional[Path]
    """The sweep's TOML file."""

    out: Path
    """The folder for the runs. Those that it already holds are skipped, or continued."""

    jobs: int = 1
    """Runs to train at once on this machine. They share out its cores and GPUs."""

    nproc: int | None = None
    """Ranks in each run. Unset: its share of this machine's GPUs, or one."""

    seeds: list[int] | None = None
    """Replaces the file's seeds."""

    slurm: bool = False
    """Write a SLURM array's script, and train nothing here. Needs --nproc."""

    dry_run: bool = False
    """Check and list the runs, and write nothing."""


def main(args: list[str]) -> None:
    """List a sweep's runs, then train them here or write a SLURM array. `--dry-run` only lists them."""
    options, flags = parse(Sweep, args=args, prog="tst sweep", return_unknown_args=True)
    if options.jobs < 1 or (options.nproc is not None and options.nproc < 1):
        raise UsageError("--jobs and --nproc must be at least 1.")
    if options.slurm and (options.nproc is None or options.jobs > 1):
        raise UsageError("--slurm needs --nproc, the GPUs for each run, and takes no --jobs.")
    import torch

    from torchtitan_tst.studies.sweep.branches import plan_jobs
    from torchtitan_tst.studies.sweep.file import read_sweep, whole_numbers
    from torchtitan_tst.studies.sweep.resolve import resolve

    logging.getLogger().setLevel(logging.ERROR)
    sweep, out, gpus = read_sweep(options.file), options.out.resolve(), torch.cuda.device_count()
    sweep = replace(sweep, seeds=whole_numbers("--seeds", options.seeds or sweep.seeds, 0))
    nproc = options.nproc or max(1, gpus // options.jobs)
    if 0 < gpus < nproc and not (options.slurm or options.dry_run):
        raise UsageError(f"--nproc {nproc} is more than this machine's {gpus} GPU(s).")
    try:
        jobs = plan_jobs(resolve(sweep, flags, nproc, out), out)
        _show(jobs)
        if options.dry_run:
            return
        if options.slurm and (chains := slurm.chains(jobs)):
            script = slurm.write_array(slurm.share_out(chains, max_array_tasks()), nproc, out)
            asks = [f"--gpus-per-node={nproc}", f"--cpus-per-task={slurm.CORES_PER_RANK * nproc}"]
            print(f"Submit it, with your cluster's flags:\n  {shlex.join(['sbatch', *asks, str(script)])}")
        elif left := Queue(jobs, options.jobs, nproc, gpus).run():
            raise UsageError(f"{len(left)} of {len(jobs)} runs are unfinished. The same command goes on.")
    except OSError as error:
        raise UsageError(f"Cannot use {error.filename or out}: {error.strerror}.") from error
    print(f"Compare the runs:\n  tst report {shlex.quote(str(options.out))} --out report.html")


def _show(jobs: list[Job]) -> None:
    to_do = shared = 0
    for job in jobs:
        done = job.last_step()
        if job.is_finished():
            state = "finished"
        elif job.is_trained():
            state = "to score"
        else:
            state = f"continue from {done:,}" if done else f"branch at {job.start:,}" if job.start else "new"
            to_do += job.steps - (done or job.start)
            shared += 0 if done else job.start
        print(f"{state:<22}{job.steps:>9,} steps  {job.path.name}")
    print(f"{len(jobs)} runs, with {to_do:,} steps to train. Branches save {shared:,} more.", flush=True)
