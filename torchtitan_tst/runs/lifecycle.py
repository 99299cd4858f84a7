"""What happens around a run's steps, on any host: taking its folder, the switch, stops, health and saves.

A host calls `claim` once, then `before_step` and `after_step` for each step, and `close` at the end. Every rank
makes the same calls.
"""

import errno
import logging
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_tst.collectives import KEEP_ALIVE_SECONDS, on_first_rank
from torchtitan_tst.data.text.tokenizer_folder import copy_tokenizer
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs import lock, state, stop
from torchtitan_tst.runs.description import Description, Launch, changes_between
from torchtitan_tst.runs.ending import Ending
from torchtitan_tst.runs.folder import TOKENIZER, RunFolder, is_complete
from torchtitan_tst.runs.identity import SCHEDULING_KEYS
from torchtitan_tst.runs.origin import Origin
from torchtitan_tst.runs.sharing import check_sharing
from torchtitan_tst.runs.steering import Action, Steering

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
        # Has the host put the switch after another step. It returns the config keys that this changes.
        self.move_switch: Callable[[int], dict[str, Any]] | None = None
        self.stopping = False
        self._stopped_by_user = False
        self._writes_folder = dist.get_rank() == 0 and not read_only
        self._description: Description | None = None  # what `claim` recorded, which each checkpoint repeats
        self._own_error: UsageError | None = None  # from `fail_after_saving` on this rank
        self._agreed_error: UsageError | None = None  # the one that all ranks raise in `close`
        self._lock: TextIO | None = None
        self._step_before_decay: int | None = None
        self.has_claimed = False

    def claim(self, make_record: Callable[[], LaunchRecord]) -> None:
        """Lock the dump folder, and record this launch. It is the first thing that writes there."""
        if self.read_only:
            return
        on_first_rank(self._take_folder)
        if on_first_rank(lambda: self.start_step) != self.start_step:
            raise UsageError(f"The ranks do not yet see the same files in {self.folder.path}. Launch again.")
        if self.saves and dist.get_world_size() > int(
            os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size())
        ):
            check_sharing(self.folder.checkpoints, self.device)
        self._step_before_decay = on_first_rank(lambda: self._record(make_record()))
        self.has_claimed, show_traceback = True, sys.excepthook

        def note_and_show(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            self.note_failure(error)
            show_traceback(kind, error, traceback)

        sys.excepthook = note_and_show

    def note_failure(self, error: BaseException) -> None:
        """Leave the cause for `tst status`. Any rank may call it, and an uncaught exception does so by itself."""
        if self.has_claimed:
            state.note_failure(self.folder, error)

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
            switching = self._writes_folder and self.folder.switch_file.exists()
            requests = [
                torch.full_like(health, value, dtype=torch.int32)
                for value in (waiting, asked, failing, switching)
            ]
            flags = torch.stack([(~health.isfinite()).int(), *requests])
            dist.all_reduce(flags, dist.ReduceOp.MAX)
            broken, waiting, asked, failing, switching = flags.tolist()
            self.stopping = bool(asked or failing)
        if failing:
            messages = [str(self._own_error)]
            dist.broadcast_object_list(messages, src=failing - 1)
            self._agreed_error = UsageError(messages[0])
        if broken:
            raise UsageError(
                f"The loss or a gradient is not finite at step {step}, so the run stopped without saving it. "
                f"{self._latest()} To go on past it, run `tst rollback {shlex.quote(str(self.folder.path))} --skip "
                f"{step}`, perhaps with --lr-scale 0.5, and launch again."
            )
        if switching and not self.stopping:
            self._end_superposition(step + 1)  # a host may have read the next step's bags already

    def must_save(self, step: int) -> bool:
        """Whether to save this step, whatever the interval says."""
        return self.stopping or step in (self.switch_step, self._step_before_decay)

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
        if not keep:
            return []
        rollback = Steering.read(self.folder).pending_rollback
        spared = self.switch_step, self._step_before_decay, rollback.roll_back_to if rollback else None
        return self.folder.retire_old_checkpoints(keep, spared)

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
        if self._agreed_error:
            outcome = f"The run stopped after step {step}, and saved nothing."
            if self.saves and step > self.start_step:
                outcome = f"The run is saved at step {step} in {self.folder.path}."
            elif self.saves:
                outcome = f"The run in {self.folder.path} stopped before step {step + 1}."
            then = " The same command goes on from there." if self.saves else ""
            raise UsageError(f"{self._agreed_error} {outcome}{then}")
        if self._lock:
            state.note_end(self.folder, step)
            lock.release(self._lock)

    def ending(self, step: int, last_step: int) -> Ending:
        """How this launch ended, once `close` has returned."""
        finished = step >= last_step
        return Ending(
            finished=finished,
            interrupted=self.stopping and not (finished or self._stopped_by_user),
            advanced=self.saves and step > self.start_step,
        )

    def _end_superposition(self, step: int) -> None:
        """Do as the switch file asks. Later launches get the new switch from the folder's steering."""
        is_sooner = self.move_switch is not None and step < self.switch_step
        if self.move_switch and is_sooner:
            self.switch_step, changes = step, self.move_switch(step)
            logger.info(f"On request, superposition will end with step {step}.")
            if self._writes_folder:
                self._record_switch(changes)
        if self._writes_folder:
            self.folder.switch_file.unlink(missing_ok=True)

    def _record_switch(self, changes: dict[str, Any]) -> None:
        assert self._description is not None
        was, sections = self._description.settings, dict.fromkeys(key.partition(".")[0] for key in changes)
        groups = [{key: changes[key] for key in changes if key.startswith(section)} for section in sections]
        Steering.read(self.folder).add(*(Action({key: was[key] for key in group}, group) for group in groups))
        self._description = described = self._description.changed(
            {**changes, "schedule.switch_step": self.switch_step}
        )
        ranks, device = described.values["ranks"], described.values["device"]
        line = Launch(state.now(), self.switch_step, ranks, device, changes_between(was, changes), live=True)
        self.folder.record_launch(line, described)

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

    def _record(self, record: LaunchRecord) -> int | None:
        """Returns the step before the decay, which all ranks must know to save."""
        folder, origin, description = self.folder, self.origin, record.description
        if Steering.read(folder).changes_to(description.settings):
            raise UsageError(
                f"`tst rollback` was given for {folder.path} while this job was starting. Launch again."
            )
        try:
            for path in folder.remove_unfinished_saves():
                logger.info(f"Removed {path}, which an interrupted save had left.")
            for path in folder.step_folders().values():
                if not is_complete(path) and any(path.glob("*")):
                    logger.warning(f"{path} is not a complete checkpoint. It is left alone, and not used.")
            state.note_start(folder)
            if origin and origin.rolls_back:
                self._roll_back(origin)
            folder.set_scores_aside(self.start_step)
            earlier = folder.description()
            launch = Launch(
                time=state.now(),
                first_step=self.start_step + 1,
                ranks=description.values["ranks"],
                device=description.values["device"],
                changes=changes_between(earlier.settings, description.settings) if earlier else {},
                rolled_back=bool(origin and origin.rolls_back),
                not_loaded=list(origin.not_loaded) if origin else [],
                extended=bool(origin and origin.extends),
                scheduled={key: value for key in SCHEDULING_KEYS if (value := description.settings[key])},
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
        return description.step_before_decay

    def _roll_back(self, origin: Origin) -> None:
        step = origin.step
        moved, finished = (
            self.folder.extend_from(step) if origin.extends else (self.folder.roll_back(step), None)
        )
        if origin.extends:
            logger.info(
                f"The run has been made longer, so it goes on from step {step}, before its decay began."
            )
        if finished:
            logger.info(f"The finished model is now in {finished}, which you can score and export.")
        for path in moved:
            logger.info(f"Rolling back to step {step}. A later checkpoint is now {path}.")


def first_on_host() -> bool:
    """Whether this is the rank that speaks for its machine."""
    return os.environ.get("LOCAL_RANK", "0") == "0"
