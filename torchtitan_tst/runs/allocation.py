"""Run a short job on every rank of this machine, or of the SLURM allocation that this shell has."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from torchtitan_tst.errors import ERROR_FILE
from torchtitan_tst.runs import slurm
from torchtitan_tst.runs.launch import ONE_MACHINE, cores_per_rank, default_ranks

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers the batch script's and salloc's shells from here, or below 0


def in_allocation() -> bool:
    """Whether this is a batch script or salloc's shell. Inside srun, a task has only its own machine."""
    step = int(os.environ.get("SLURM_STEP_ID", -1))
    return slurm.in_job() and not 0 <= step < FIRST_SPECIAL_STEP


def interrupt_on_signals() -> None:
    """Treat a kill, SLURM's time limit or a closed terminal as Ctrl-C, so that the caller can clean up."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)


def run_on_all_ranks(
    module: str,
    args: Sequence[str],
    nproc: int | None,
    log: Path,
    seconds: float | None,
    error_file: Path | None = None,
) -> int | None:
    """Run `python -m module args` under torchrun, with `nproc` ranks a machine or else one a GPU.

    Returns the exit status, or None if the job was ended for taking more than `seconds`. A rank that ends with a
    `UsageError` writes it in `error_file`, if one is given.
    """
    nodes = slurm.node_count() if in_allocation() else 1
    command = [sys.executable, "-m", __name__, str(nodes), str(nproc or 0), "-m", module, *args]
    if in_allocation():
        command = [*slurm.srun_on_each_node(), *command]
    environment = os.environ | ({ERROR_FILE: str(error_file)} if error_file else {})
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        ) as job,
    ):
        try:
            return job.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            job.terminate()  # torchrun and srun both end their tasks before they exit


def _become_torchrun(nodes: int, nproc: int, args: list[str]) -> None:
    """This part runs on each machine, which alone knows its GPUs and cores."""
    nproc, rendezvous = nproc or default_ranks(), list(ONE_MACHINE)
    if nodes > 1:
        rendezvous = [
            f"--nnodes={nodes}",
            f"--node-rank={os.environ['SLURM_NODEID']}",
            f"--rdzv-endpoint={slurm.meeting_point()}",
        ]
    os.environ.setdefault("OMP_NUM_THREADS", str(cores_per_rank(nproc)))
    torchrun = [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={nproc}"]
    os.execv(sys.executable, [*torchrun, *args])


if __name__ == "__main__":
    _become_torchrun(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
