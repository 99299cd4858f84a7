"""The body of a SLURM batch job, for a run or a sweep: start the work, stop it in time, and requeue what is left.

SLURM tells a job of its end in three ways:

- Before the time limit, `--signal` sends SIGUSR1 to this process.
- A preemption sends SIGTERM only to the job's steps, so the work runs as a step. squeue then shows a PreemptTime.
- scancel, and the time limit itself, send SIGTERM to this process too.

Only the first two lead to a requeue, and only if the work says that it was interrupted.
"""

import math
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs import slurm, stop
from torchtitan_tst.runs.ending import ENDING_FILE, Ending

WARNING_SECONDS = 660  # the script's --signal, and the minute by which SLURM may send it early
LAST_SECONDS = 60  # the work stops this long before the limit even if no warning came
RETRY_SECONDS = 60  # after squeue has failed
KILLED = (128 + signal.SIGTERM, 128 + signal.SIGKILL)  # srun's exit status for such a step


def seconds_until_stop(status: slurm.JobStatus | None, *, warned: bool) -> float:
    """How much longer the work may go on.

    A job of 10 minutes gets its 10-minute warning as it starts, so a short job keeps the first half of its time.
    A warning with more time left was sent by hand or by the user's own `--signal`, and counts at once.
    """
    if status is None:
        return 0 if warned else RETRY_SECONDS
    if status.preempted or (warned and status.left > WARNING_SECONDS):
        return 0
    return max(0, status.left - min(WARNING_SECONDS if warned else LAST_SECONDS, status.limit / 2))


class BatchJob:
    """It takes over this process's signals."""

    def __init__(self) -> None:
        slurm.forget_submitters_step()
        self.warned = self.cancelled = self.out_of_time = False
        self.status: slurm.JobStatus | None = None  # the latest that SLURM gave
        signal.signal(signal.SIGUSR1, lambda *args: setattr(self, "warned", True))
        signal.signal(signal.SIGTERM, lambda *args: setattr(self, "cancelled", True))

    def run(self, command: list[str]) -> tuple[int, Ending | None]:
        """Run `command` on each node, and requeue the job if that is due. Returns an exit status and the ending."""
        shared = Path.cwd() if slurm.node_count() > 1 else None
        try:
            scratch = tempfile.TemporaryDirectory(prefix=f".tst-job-{slurm.job_name()}-", dir=shared)
        except OSError as error:
            raise UsageError(
                f"Cannot write in {shared}: {error.strerror}. Submit the job from a shared folder of yours."
            ) from error
        with scratch as folder:
            code = self._run_step(command, Path(folder))
            ending = Ending.read(Path(folder, "ending"))
        # A preemption's SIGTERM kills a step that has only just begun, before it can leave an ending.
        if not self.cancelled and (ending.interrupted if ending else code in KILLED):
            code = 0 if self._requeue(ending) else code
        return code, ending

    def seconds_left(self) -> float | None:
        """For work that has nothing to save, and so can ignore the warning. None if there is no known limit."""
        seconds = seconds_until_stop(status := slurm.job_status(), warned=False)
        return seconds if status and seconds < math.inf else None

    def _run_step(self, command: list[str], folder: Path) -> int:
        """srun gives up if the controller does not answer, so a step that never began is tried again."""
        stop_file, began = folder / "stop", folder / "began"
        environment = {**os.environ, stop.STOP_FILE: str(stop_file), ENDING_FILE: str(folder / "ending")}
        srun = [*slurm.srun_on_each_node(), "sh", "-c", ': > "$0"; exec "$@"', str(began), *command]
        for attempt in range(slurm.ATTEMPTS):
            time.sleep(attempt * slurm.MAX_PAUSE_SECONDS)
            # `scancel --full` signals our whole process group, and on SIGTERM srun kills its step unsaved.
            step = subprocess.Popen(srun, env=environment, stdin=subprocess.DEVNULL, process_group=0)
            self._wait_for_stop(step)
            stop_file.touch()
            if step.wait() in (0, *KILLED) or began.exists() or self.cancelled:
                break
            stop_file.unlink()
        return step.returncode

    def _wait_for_stop(self, step: subprocess.Popen[bytes]) -> None:
        """Until the step has ended, or must. SLURM is asked again at each deadline, since a limit can change."""
        warned, deadline = self.warned, 0.0
        while step.poll() is None and not self.cancelled:
            if warned != self.warned or time.monotonic() >= deadline:
                warned, status = self.warned, slurm.job_status()
                self.status = status or self.status
                if not (seconds := seconds_until_stop(status, warned=warned)):
                    self.out_of_time = True
                    print("The job's time is nearly up. Saving and stopping.", flush=True)
                    return
                deadline = time.monotonic() + seconds
            with suppress(subprocess.TimeoutExpired):
                step.wait(0.2)

    def _requeue(self, ending: Ending | None) -> bool:
        """Requeue after a warning or a preemption. Any other signal was someone's wish to stop the work."""
        if not (ending and ending.advanced and self.out_of_time):
            self.status = slurm.job_status(slurm.OUTAGE_ATTEMPTS)
            if not (self.status and self.status.preempted):
                if ending and self.out_of_time:
                    raise UsageError(
                        "The job saved no new step in its time, so it is not requeued: it would do the same again. "
                        "Give sbatch a longer --time, and keep checkpoint.enable on."
                    )
                return False
        if not self.status or self.status.may_requeue:
            print(f"Requeueing job {slurm.job_name()}.", flush=True)
            if slurm.requeue():
                return True
        raise UsageError(
            "The job has stopped, and cannot be requeued. Submit it again to go on from its save."
        )
