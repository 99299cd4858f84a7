"""Train a sweep's runs on this machine, several at a time, each as a `tst train` process."""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchtitan_tst.data.pins import Pins
from torchtitan_tst.errors import ERROR_FILE, UsageError
from torchtitan_tst.files import write_whole
from torchtitan_tst.runs import stop
from torchtitan_tst.runs.ending import ENDING_FILE, Ending
from torchtitan_tst.runs.folder import RunFolder, is_complete
from torchtitan_tst.runs.metrics_file import last_metrics

RUN_FILE, LOG_FILE, LOCK_FILE = "sweep-run.toml", "train.log", ".lock"


def refuse_steering(run: Path) -> None:
    """A sweep knows its runs by their settings, and would no longer know this one."""
    if (run / RUN_FILE).exists():
        raise UsageError(
            f"{run} belongs to a sweep, which compares runs by their settings. Change those in the sweep file, or copy "
            f"the folder and delete the copy's {RUN_FILE} to steer it by itself."
        )


@dataclass(frozen=True)
class Job:
    """One run for the queue to train: its folder, its config files, and the checkpoint that it may branch from."""

    folder: str
    steps: int
    checkpoint_folder: str = "checkpoint"
    evaluates: bool = False
    alone: str = ""  # its TOML file, to train from step 0
    branched: str = ""  # the same, to go on from `origin`
    parent: str = ""
    origin: str = ""  # the parent's checkpoint after step `start`
    start: int = 0
    # The fields of its data's `Pins`. A stored plan that has none was made before there were any.
    pins: dict[str, Any] = field(default_factory=lambda: {"version_1": True}, compare=False)

    @property
    def path(self) -> Path:
        """`folder` as a `Path`. The field is a string so that a job can be saved as JSON."""
        return Path(self.folder)

    @property
    def run_folder(self) -> RunFolder:
        """Its dump folder."""
        return RunFolder(self.path, self.checkpoint_folder)

    def last_step(self) -> int:
        """The last that it has logged."""
        return last_metrics(self.path).get("step", 0)

    def is_trained(self) -> bool:
        """Validated and saved at its last step. Deleting all of its checkpoints does not undo that."""
        folder, last = self.run_folder, last_metrics(self.path)
        validated = last.get("step") == self.steps and "val_loss" in last
        return validated and (self.steps in folder.saved_steps() or not folder.step_folders())

    def is_finished(self) -> bool:
        """Trained, and scored if it asks for that and still has its last checkpoint."""
        folder = self.run_folder
        can_score = self.evaluates and self.steps in folder.saved_steps()
        return self.is_trained() and (not can_score or self.steps in folder.score_files())

    def has_origin(self) -> bool:
        """Whether it can branch now."""
        return bool(self.origin) and is_complete(Path(self.origin))

    def write_files(self) -> Path:
        """Put in its folder all that `tst train` needs, and return the TOML file."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_whole(
            self.path / RUN_FILE, self.config().encode()
        )  # first, since it marks the folder as a sweep's
        self.run_folder.keep_data_pins(Pins(**self.pins))
        return self.path / RUN_FILE

    def config(self) -> str:
        """Its TOML file. Once a run has a checkpoint, it no longer matters where it could branch from."""
        return self.branched if self.has_origin() and not self.run_folder.saved_steps() else self.alone


@dataclass(frozen=True)
class Running:
    """A run's `tst train` process, and the files in which it says how it ended."""

    job: Job
    process: subprocess.Popen[bytes]
    error_file: Path
    ending_file: Path


class Queue:
    """A signal makes the running runs save and stop. A run that fails does not hold up the others."""

    def __init__(self, jobs: list[Job], at_once: int, nproc: int, gpus: int = 0) -> None:
        self.waiting = [job for job in jobs if not job.is_finished()]
        self.running: dict[int, Running] = {}
        self.failed: list[Job] = []
        self.interrupted: list[Job] = []  # because the whole queue stopped
        self.stopped_singly: list[Job] = []  # by the user, through the run's stop file or a signal to it
        self.at_once, self.nproc, self.gpus = at_once, nproc, gpus
        self.total = len(self.waiting)
        self.stop_signal: int | None = None

    @property
    def stopping(self) -> bool:
        """Whether the queue has been asked to stop."""
        return self.stop_signal is not None

    def run(self) -> list[Job]:
        """Returns the runs that are left to train. One that only lacks its scores is not among them."""
        with stop.handling(stop.stop_signals(), self._stop), tempfile.TemporaryDirectory() as scratch:
            try:
                while self.running or (self.waiting and not self.stopping):
                    if stop.launcher_asks() and not self.stopping:
                        self._stop(signal.SIGTERM, None)
                    self._start_some(Path(scratch))
                    time.sleep(0.2)
                    self._collect()
            except BaseException:
                self._stop(signal.SIGTERM, None)
                for running in self.running.values():  # they still need their files in `scratch`
                    running.process.wait()
                raise
        left = self.failed + self.stopped_singly + self.interrupted + self.waiting
        return [job for job in left if not job.is_trained()]

    def _stop(self, number: int, frame: object) -> None:
        self.stop_signal = number
        for running in self.running.values():
            running.process.send_signal(number)
        with suppress(OSError):  # the signal may have come from a terminal that closed
            os.write(2, b"Saving and stopping. Ctrl-C stops at once.\n")

    def _start_some(self, scratch: Path) -> None:
        for job in list(self.waiting):
            free = [slot for slot in range(self.at_once) if slot not in self.running]
            if not free or self.stopping:
                return
            ahead = [*self.waiting, *(running.job for running in self.running.values())]
            if job.has_origin() or all(other.path.name != job.parent for other in ahead):
                self._start(job, free[0], scratch)

    def _start(self, job: Job, slot: int, scratch: Path) -> None:
        job.path.mkdir(parents=True, exist_ok=True)
        with (job.path / LOCK_FILE).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return  # another sweep is training it, so look again later
            self.waiting.remove(job)
            if job.is_finished():
                return
            file = job.write_files()
            command = [sys.executable, "-m", "torchtitan_tst", "train", str(file), f"--nproc={self.nproc}"]
            files = {name: Path(tempfile.mkdtemp(dir=scratch), name) for name in (ERROR_FILE, ENDING_FILE)}
            with (job.path / LOG_FILE).open("ab") as log:
                process = subprocess.Popen(
                    command,
                    env=self._environment(slot) | files,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],  # so that the lock lasts as long as the run
                    start_new_session=True,  # so that Ctrl-C reaches it once, through `_stop`
                )
        self.running[slot] = Running(job, process, files[ERROR_FILE], files[ENDING_FILE])
        if self.stopping:
            process.terminate()
        self._say("Started", job)

    def _environment(self, slot: int) -> dict[str, str]:
        threads = max(1, len(os.sched_getaffinity(0)) // (self.at_once * self.nproc))
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        for name in (stop.STOP_FILE, "WANDB_RUN_ID"):  # each run needs its own
            environment.pop(name, None)
        if self.gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            ids = visible.split(",") if visible else list(map(str, range(self.gpus)))
            mine = (ids[(slot * self.nproc + rank) % self.gpus] for rank in range(self.nproc))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(mine)
        return environment

    def _collect(self) -> None:
        for slot, running in list(self.running.items()):
            if running.process.poll() is not None:
                del self.running[slot]
                self._record_end(running)

    def _record_end(self, running: Running) -> None:
        job, code, ending = running.job, running.process.returncode, Ending.read(running.ending_file)
        causes = [f"error: {running.error_file.read_text()}"] if running.error_file.exists() else []
        see_log = f"See {job.path / LOG_FILE}"
        # Our own signal kills a run that is only starting, and a second Ctrl-C aborts any.
        ended_by_us = self.stopping and not causes and (code < 0 or self.stop_signal == signal.SIGINT)
        if job.is_finished():
            self._say("Finished", job)
        elif job.is_trained():
            if self.stopping:
                self.interrupted.append(job)
            advice = [f"To score it: {shlex.join(ending.scoring)}"] if ending else causes
            self._say("Finished, without its scores:", job, *advice, see_log)
        elif code and not ended_by_us:
            self.failed.append(job)
            self._say("Failed", job, *causes, see_log)
        else:
            with_queue = self.stopping and (ending is None or ending.interrupted)
            (self.interrupted if with_queue else self.stopped_singly).append(job)
            self._say("Stopped", job)

    def _say(self, event: str, job: Job, *details: str) -> None:
        done = self.total - len(self.waiting) - len(self.running)
        line = f"{time.strftime('%H:%M:%S')} [{done}/{self.total}] {event} {job.path.name}"
        print(line, *details, sep="\n  ", flush=True)
