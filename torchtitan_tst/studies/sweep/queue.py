"""Train a sweep's runs on this machine, several at a time, each as a `tst train` process."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from torchtitan_tst.files import write_whole
from torchtitan_tst.runs.folder import RunFolder, is_complete
from torchtitan_tst.runs.metrics_file import last_metrics
from torchtitan_tst.runs.stop import stop_signals

RUN_FILE, LOG_FILE, LOCK_FILE = "sweep-run.toml", "train.log", ".lock"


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

    def is_finished(self) -> bool:
        """Validated, saved and scored. Deleting all of a finished run's checkpoints does not undo that."""
        folder, last = self.run_folder, last_metrics(self.path)
        validated = last.get("step") == self.steps and "val_loss" in last
        whole = self.steps in folder.saved_steps()
        saved = whole or not folder.step_folders()
        scored = not (self.evaluates and whole) or self.steps in folder.score_files()
        return validated and saved and scored

    def has_origin(self) -> bool:
        """Whether it can branch now."""
        return bool(self.origin) and is_complete(Path(self.origin))

    def config(self) -> str:
        """Its TOML file. Once a run has a checkpoint, it no longer matters where it could branch from."""
        return self.branched if self.has_origin() and not self.run_folder.saved_steps() else self.alone


class Queue:
    """A signal makes the running runs save and stop. A run that fails does not hold up the others."""

    def __init__(self, jobs: list[Job], at_once: int, nproc: int, gpus: int = 0) -> None:
        self.waiting = [job for job in jobs if not job.is_finished()]
        self.running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
        self.unfinished: list[Job] = []
        self.at_once, self.nproc, self.gpus = at_once, nproc, gpus
        self.total, self.stopping = len(self.waiting), False

    def run(self) -> list[Job]:
        """Returns the runs that are left to do."""
        handlers = {number: signal.signal(number, self._stop) for number in stop_signals()}
        try:
            while self.running or (self.waiting and not self.stopping):
                self._start_some()
                time.sleep(0.2)
                self._collect()
        except BaseException:
            self._stop(signal.SIGTERM, None)
            raise
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return self.unfinished + self.waiting

    def _stop(self, number: int, frame: object) -> None:
        self.stopping = True
        os.write(2, b"Saving and stopping. Ctrl-C stops at once.\n")
        for _, process in self.running.values():
            process.send_signal(number)

    def _start_some(self) -> None:
        for job in list(self.waiting):
            free = [slot for slot in range(self.at_once) if slot not in self.running]
            if not free or self.stopping:
                return
            ahead = [*self.waiting, *(other for other, _ in self.running.values())]
            if job.has_origin() or all(other.path.name != job.parent for other in ahead):
                self._start(job, free[0])

    def _start(self, job: Job, slot: int) -> None:
        job.path.mkdir(parents=True, exist_ok=True)
        with (job.path / LOCK_FILE).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return  # another sweep is training it, so look again later
            self.waiting.remove(job)
            if job.is_finished():
                return
            file = job.path / RUN_FILE
            write_whole(file, job.config().encode())
            command = [sys.executable, "-m", "torchtitan_tst", "train", str(file), f"--nproc={self.nproc}"]
            with (job.path / LOG_FILE).open("ab") as log:
                process = subprocess.Popen(
                    command,
                    env=self._environment(slot),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],  # so that the lock lasts as long as the run
                    start_new_session=True,  # so that Ctrl-C reaches it once, through `_stop`
                )
        self.running[slot] = job, process
        if self.stopping:
            process.terminate()
        self._say("Started", job)

    def _environment(self, slot: int) -> dict[str, str]:
        threads = max(1, len(os.sched_getaffinity(0)) // (self.at_once * self.nproc))
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        for name in ("TST_STOP_FILE", "WANDB_RUN_ID"):  # each run needs its own
            environment.pop(name, None)
        if self.gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            ids = visible.split(",") if visible else list(map(str, range(self.gpus)))
            mine = (ids[(slot * self.nproc + rank) % self.gpus] for rank in range(self.nproc))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(mine)
        return environment

    def _collect(self) -> None:
        for slot, (job, process) in list(self.running.items()):
            if process.poll() is None:
                continue
            del self.running[slot]
            if job.is_finished():
                self._say("Finished", job)
                continue
            self.unfinished.append(job)
            if self.stopping or not process.returncode:
                self._say("Stopped", job)
                continue
            log = (job.path / LOG_FILE).read_text("utf-8", "replace").splitlines()
            causes = [line for line in log if line.startswith("error: ")][-1:]
            self._say("Failed", job, *causes, f"See {job.path / LOG_FILE}")

    def _say(self, event: str, job: Job, *details: str) -> None:
        done = self.total - len(self.waiting) - len(self.running)
        line = f"{time.strftime('%H:%M:%S')} [{done}/{self.total}] {event} {job.path.name}"
        print(line, *details, sep="\n  ", flush=True)
