"""Run trials, each in processes of its own so that running out of memory ends only that trial."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_json
from torchtitan_tst.hosts.titan_toml import trial
from torchtitan_tst.hosts.titan_toml.model import memory, sizes
from torchtitan_tst.hosts.titan_toml.registry import extended_spec
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.hosts.titan_toml.spec import build_model
from torchtitan_tst.runs.allocation import run_on_all_ranks
from torchtitan_tst.tuning.search import Settings

MAX_MEMORY = 0.9  # of the device. A long run needs the rest for the allocator's slack, CUDA and NCCL
TOO_FULL = f"needs over {MAX_MEMORY:.0%} of the memory"
KILLED = "killed, probably for want of host memory"


class OutOfTime(Exception):
    """No further trial would end before the deadline."""


@dataclass(frozen=True)
class Speed:
    """What a trial says of the whole run. `mfu` is None on a CPU."""

    step_seconds: float  # the mean over both phases
    tokens_per_second: float  # of all ranks
    mfu: float | None
    peak_bytes: int
    device_hours: float


@dataclass(frozen=True)
class Outcome:
    """One trial. It has a `speed` if it ran, and a `failure` if its settings cannot be used."""

    settings: Settings
    speed: Speed | None
    failure: str | None


class Trials:
    """Measures changes to the config that `args` give. `on_outcome` hears of each trial as it ends."""

    machine: trial.Machine

    def __init__(
        self,
        args: list[str],
        nproc: int | None,
        scratch: Path,
        minutes: float,
        on_outcome: Callable[[Outcome], None],
    ) -> None:
        self.args, self.nproc, self.scratch, self.on_outcome = args, nproc, scratch, on_outcome
        self.deadline = time.monotonic() + 60 * minutes
        self.fixed: Settings = {}  # changes that every later trial gets
        self.outcomes: list[Outcome] = []
        self._quickest = math.inf

    def plan(self, settings: Settings) -> Run:
        """The run that these settings give on this machine."""
        config = trial.trial_config(self.args, self.fixed | settings, self.scratch / "plan")
        return Run.plan(config, extended_spec(config).builder.stock, self.machine.ranks)

    def may_fit(self, settings: Settings) -> bool:
        """See `Judge`."""
        try:
            run = self.plan(settings)
            model = build_model(run)
        except UsageError:
            return False
        uses = memory.estimate(run, model, sizes.count(model, run.model_args, run.config.training.seq_len))
        return memory.on_device(uses) <= self.machine.memory

    def seconds(self, settings: Settings) -> float | None:
        """See `Judge`."""
        outcome = self.measure(settings)
        return None if outcome.failure or not outcome.speed else outcome.speed.step_seconds

    def measure(self, settings: Settings) -> Outcome:
        """Run one trial. Raises `OutOfTime` at the deadline."""
        start, folder = time.monotonic(), self.scratch / str(len(self.outcomes))
        if self.outcomes and start + min(self._quickest, 60) > self.deadline:
            raise OutOfTime
        folder.mkdir()
        write_json(folder / trial.CHANGES, self.fixed | settings)
        log = folder / "log.txt"
        status = run_on_all_ranks(
            trial.__name__, [str(folder), *self.args], self.nproc, log, self.deadline - start
        )
        if status is None:
            raise OutOfTime
        self._quickest = min(self._quickest, time.monotonic() - start)
        if (folder / trial.MACHINE).exists():
            self.machine = trial.Machine(**json.loads((folder / trial.MACHINE).read_text()))
        if (folder / trial.RESULT).exists():
            speed = self._speed(
                settings, trial.Measurement(**json.loads((folder / trial.RESULT).read_text()))
            )
            too_full = speed.peak_bytes > MAX_MEMORY * self.machine.memory
            outcome = Outcome(settings, speed, TOO_FULL if too_full else None)
        else:
            outcome = Outcome(settings, None, _failure(folder / trial.FAILURE, log))
        self.outcomes.append(outcome)
        self.on_outcome(outcome)
        return outcome

    def _speed(self, settings: Settings, measured: trial.Measurement) -> Speed:
        run = self.plan(settings)
        steps, with_bags = run.config.training.steps, run.schedule.switch_step
        sequences, timed_batch = run.batch_sizes.total, run.batch_sizes.at(steps)
        seconds = sequences(with_bags, steps) / timed_batch * measured.seconds["next_token"]
        seconds += sequences(0, with_bags) / timed_batch * measured.seconds.get("superposition", 0)
        end, device_seconds = run.after(steps), seconds * self.machine.ranks
        counts = sizes.count(build_model(run), run.model_args, run.config.training.seq_len)
        mfu = counts.flops_per_position * end.positions / device_seconds / measured.peak_flops
        return Speed(
            step_seconds=seconds / steps,
            tokens_per_second=end.tokens / seconds,
            mfu=None if math.isnan(mfu) else mfu,
            peak_bytes=measured.peak_bytes,
            device_hours=device_seconds / 3600,
        )


def _failure(cause: Path, log: Path) -> str:
    text = log.read_text(errors="replace")
    if "SIGKILL" in text.rpartition("Root Cause")[2]:  # where torchrun names the rank that failed first
        return KILLED
    if cause.exists():
        return cause.read_text()
    return "it did not start:\n" + "\n".join(text.splitlines()[-20:])
