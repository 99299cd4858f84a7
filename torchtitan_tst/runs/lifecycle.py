"""What happens around a run's steps, on any host: taking its folder, the switch, stops, health and saves.

A host calls `claim` once, then `before_step` and `after_step` for each step, and `close` at the end. Every rank
makes the same calls.
"""

import errno
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TextIO
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_tst.collectives import KEEP_ALIVE_SECONDS, on_first_rank
from torchtitan_tst.data.text.tokenizer_folder import copy_tokenizer
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs import lock, stop
from torchtitan_tst.runs.description import Description, Launch, changes_between
from torchtitan_tst.runs.ending import Ending
from torchtitan_tst.runs.folder import TOKENIZER, RunFolder, is_complete
from torchtitan_tst.runs.origin import Origin

SHARING_SECONDS = 3  # for another machine to see a new file
NFS_SHARING_SECONDS = 90  # NFS remembers for up to a minute that a name was not there
NO_RANK = -1
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchRecord:
    """What a launch leaves in its dump folder before it trains."""

    description: Description
    launch_config: str
    tokenizer: Path


class Lifecycle:
    """One launch of a run. With `read_only` it writes nothing, and with `saves` it makes checkpoints."""

    def __init__(
        self,
        folder: RunFolder,
        origin: Origin | None,
        device: torch.device,
        *,
        start_step: int,
        switch_step: int,
        saves: bool,
        read_only: bool,
    ) -> None:
        self.folder, self.origin, self.device = folder, origin, device
        self.start_step, self.switch_step, self.saves, self.read_only = (
            start_step,
            switch_step,
            saves,
            read_only,
        )
        self.at_switch: list[Callable[[], None]] = []
        self.stopping = False
        self._stopped_by_user = False
        self._writes_folder = dist.get_rank() == 0 and not read_only
        self._description: Description | None = None  # what `claim` recorded, which each checkpoint repeats
        self._own_error: UsageError | None = None  # from `fail_after_saving` on this rank
        self._agreed_error: UsageError | None = None  # the one that all ranks raise in `close`
        self._lock: TextIO | None = None

    def claim(self, make_record: Callable[[], LaunchRecord]) -> None:
        """Lock the dump folder, and record this launch. It is the first thing that writes there."""
        if self.read_only:
            return
        on_first_rank(self._take_folder)
        if self.saves and dist.get_world_size() > int(
            os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size())
        ):
            self._check_sharing()
        on_first_rank(lambda: self._record(make_record()))

    def before_step(self, step: int) -> None:
        """The step before is over, and saved. If it was the last in superposition, this is the switch."""
        if step - 1 == self.switch_step > 0:
            for callback in self.at_switch:
                callback()

    def fail_after_saving(self, error: UsageError) -> None:
        """Stop all ranks at the next `after_step` and save that step. `close` then raises `error` on every rank.

        One rank is enough to call it, from any thread: for instance, one that cannot read a later step's data.
        """
        self._own_error = self._own_error or error

    def after_step(self, step: int, health: Tensor, has_data: Callable[[float], bool] | None = None) -> None:
        """Agree on whether to stop. Raises if `health`, a sum of losses and norms, is not finite on any rank.

        This is the step's one wait for the device, so it comes after the update has been launched. An update from a
        bad gradient is never saved: the error ends the run first.

        `has_data(seconds)` says whether the next step's data has come within that time. While a rank is without it,
        as in an outage, all keep meeting here. In the next step's collectives they would time out, unsaved.
        """
        broken, waiting, self.stopping = False, True, False
        while waiting and not (broken or self.stopping):
            waiting = has_data is not None and not has_data(KEEP_ALIVE_SECONDS)
            asked = stop.signalled.is_set() or (first_on_host() and stop.stop_file_exists(self.folder))
            failing = (
                dist.get_rank() + 1 if self._own_error else 0
            )  # so that each flag is 0 while all is well
            requests = [
                torch.full_like(health, value, dtype=torch.int32) for value in (waiting, asked, failing)
            ]
            flags = torch.stack([(~health.isfinite()).int(), *requests])
            dist.all_reduce(flags, dist.ReduceOp.MAX)
            broken, waiting, asked, failing = flags.tolist()
            self.stopping = bool(asked or failing)
        if failing:
            messages = [str(self._own_error)]
            dist.broadcast_object_list(messages, src=failing - 1)
            self._agreed_error = UsageError(messages[0])
        if broken:
            raise UsageError(
                f"The loss or a gradient is not finite at step {step}, so the run stopped without saving it. "
                f"{self._latest()} Resume with a lower optimizer.lr, or roll back with checkpoint.load_step and "
                "data.skip_steps."
            )

    def must_save(self, step: int) -> bool:
        """Whether to save this step, whatever the interval says."""
        return self.stopping or step == self.switch_step

    def begin_save(self, checkpoint: Path) -> None:
        """Call it before anything is written into `checkpoint`."""

        def prepare() -> None:
            assert self._description is not None
            try:
                self.folder.begin_save(checkpoint, self._description)
                copy_tokenizer(self.folder.tokenizer, checkpoint / TOKENIZER)
            except OSError as error:
                raise self.could_not_write(error) from error

        on_first_rank(prepare)

    def end_saves(self, keep: int = 0) -> list[Path]:
        """Note the saves that have ended. Returns the checkpoints, beyond the latest `keep`, to delete."""
        if not self._writes_folder:
            return []
        self.folder.end_saves()
        return self.folder.retire_old_checkpoints(keep, self.switch_step) if keep else []

    def could_not_write(self, cause: BaseException) -> UsageError:
        """The error for a save or a log line that failed."""
        causes = [cause, cause.__cause__, cause.__context__]
        where = next(path for path in (self.folder.checkpoints, self.folder.path, Path()) if path.exists())
        # Torch's writer hides the system's error behind one of its own about positions in the file.
        full = "unexpected pos" in str(cause) or any(getattr(each, "errno", 0) in NO_SPACE for each in causes)
        free = f"{shutil.disk_usage(where).free / 2**30:,.1f} GiB free"
        why = f"the disk or your quota is full ({free}). Make room, and launch again" if full else cause
        return UsageError(f"The run could not be saved in {self.folder.path}: {why}. {self._latest()}")

    def close(self, step: int) -> None:
        """Call it after the last save has ended. Raises the error of any rank's `fail_after_saving`."""
        self.end_saves()
        if self.stopping:
            self._stopped_by_user = self._take_stop_file()
            if first_on_host() and not self._agreed_error:
                then = "The same command goes on from there." if self.saves else "Nothing was saved."
                logger.info(f"Stopped on request after step {step}. {then}")
        if self._lock:
            self._lock.close()
        if self._agreed_error:
            outcome = f"The run stopped after step {step}, and saved nothing."
            if self.saves and step > self.start_step:
                outcome = f"The run is saved at step {step} in {self.folder.path}."
            elif self.saves:
                outcome = f"The run in {self.folder.path} stopped before step {step + 1}."
            then = " The same command goes on from there." if self.saves else ""
            raise UsageError(f"{self._agreed_error} {outcome}{then}")

    def ending(self, step: int, last_step: int) -> Ending:
        """How this launch ended, once `close` has returned."""
        finished = step >= last_step
        return Ending(
            finished=finished,
            interrupted=self.stopping and not (finished or self._stopped_by_user),
            advanced=self.saves and step > self.start_step,
        )

    def _take_stop_file(self) -> bool:
        """Remove the user's stop file. Returns whether any machine saw one, even one made during the save."""
        seen = first_on_host() and self.folder.stop_file.exists()
        if seen and not self.read_only:  # or the file may be meant for a job that is training there
            self.folder.stop_file.unlink(missing_ok=True)
        seen_anywhere = torch.tensor(int(seen), device=self.device)
        dist.all_reduce(seen_anywhere, dist.ReduceOp.MAX)
        return bool(seen_anywhere)

    def _latest(self) -> str:
        steps = self.folder.saved_steps()
        return f"Its latest checkpoint is step {max(steps)}." if steps else "It has no checkpoint."

    def _take_folder(self) -> None:
        try:
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock.hold(self.folder.lock_file)
        except OSError as error:
            raise UsageError(
                f"Cannot write in job.dump_folder, {self.folder.path}: {error.strerror}."
            ) from error
        planned = self.origin.step if self.origin else -1
        if max(self.folder.saved_steps(), default=-1) != planned and not (
            self.origin and self.origin.rolls_back
        ):
            raise UsageError(
                f"Another job saved in {self.folder.path} while this one was starting. Launch again."
            )

    def _check_sharing(self) -> None:
        """Each machine would save only its own part of a checkpoint, and none could be loaded."""
        where = self.folder.checkpoints

        def leave_a_file() -> str:
            where.mkdir(parents=True, exist_ok=True)
            (where / (name := f".shared-{uuid4().hex}")).touch()
            return name

        name, on_nfs = on_first_rank(leave_a_file), lock.mount_of(where.resolve())[0].startswith("nfs")
        deadline = time.monotonic() + (NFS_SHARING_SECONDS if on_nfs else SHARING_SECONDS)
        while not (seen := _is_there(where.absolute() / name)) and time.monotonic() < deadline:
            time.sleep(0.5)
        blind = torch.tensor(NO_RANK if seen else dist.get_rank(), device=self.device)
        dist.all_reduce(blind, dist.ReduceOp.MAX)
        rank = int(blind)
        on_first_rank((where / name).unlink)
        if rank != NO_RANK:
            raise UsageError(
                f"{where} is not shared: rank {rank} does not see what rank 0 writes there, so no checkpoint could be "
                "loaded. Put job.dump_folder on a file system that all machines mount."
            )

    def _record(self, record: LaunchRecord) -> None:
        folder, origin, description = self.folder, self.origin, record.description
        try:
            for path in folder.remove_unfinished_saves():
                logger.info(f"Removed {path}, which an interrupted save had left.")
            for path in folder.step_folders().values():
                if not is_complete(path) and any(path.glob("*")):
                    logger.warning(f"{path} is not a complete checkpoint. It is left alone, and not used.")
            if origin and origin.rolls_back:
                for path in folder.roll_back(origin.step):
                    logger.info(f"Rolling back to step {origin.step}. A later checkpoint is now {path}.")
            folder.set_scores_aside(self.start_step)
            earlier = folder.description()
            launch = Launch(
                time=datetime.now(UTC).isoformat(timespec="seconds"),
                first_step=self.start_step + 1,
                ranks=description.values["ranks"],
                device=description.values["device"],
                changes=changes_between(earlier.settings, description.settings) if earlier else {},
                rolled_back=bool(origin and origin.rolls_back),
                not_loaded=list(origin.not_loaded) if origin else [],
            )
            folder.record_launch(launch, description)
            copy_tokenizer(record.tokenizer, folder.tokenizer)
            if not folder.write_launch_config(record.launch_config):
                logger.warning(f"{folder.launch_config} is a file of yours, so it is left as it is.")
        except OSError as error:
            raise self.could_not_write(error) from error
        self._description = description
        for key, (old, new) in launch.changes.items():
            logger.info(f"From step {launch.first_step} on, {key} is {new!r}. It was {old!r}.")


def _is_there(path: Path) -> bool:
    for folder in reversed(path.parents):  # opening a folder makes NFS check what it remembers of it
        with suppress(OSError), os.scandir(folder):
            pass
    return path.exists()


def first_on_host() -> bool:
    """Whether this is the rank that speaks for its machine."""
    return os.environ.get("LOCAL_RANK", "0") == "0"
