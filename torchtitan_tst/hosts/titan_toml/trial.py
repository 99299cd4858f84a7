"""One trial of `tst tune`: a few real steps of a config, timed, in a folder of their own.

    torchrun -m torchtitan_tst.hosts.titan_toml.trial FOLDER --job.config_file run.toml ...

It reads the settings to change from FOLDER, and leaves its result or the cause of its failure there.
"""

import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.tools.logging import init_logger
from torchtitan.train import Trainer

from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_json, write_whole
from torchtitan_tst.hosts.titan_toml import registry
from torchtitan_tst.hosts.titan_toml.config import Config, change_settings, load_config, settle
from torchtitan_tst.hosts.titan_toml.fixes import cpu
from torchtitan_tst.runs.length import batch_sizes

WARM_UP, TIMED = 2, 4  # steps in each phase
CHANGES, MACHINE, RESULT, FAILURE = "changes.json", "machine.json", "result.json", "failure.txt"
OUT_OF_MEMORY = "out of memory"

# A trial must not read, write or announce anything of the real run's.
APART = {
    "checkpoint.folder": "checkpoint",
    "checkpoint.load_only": True,
    "checkpoint.load_step": -1,
    "evaluation.tasks": [],
    "checkpoint.initial_load_path": None,
    "checkpoint.initial_load_in_hf": False,
    "checkpoint.create_seed_checkpoint": False,
    "checkpoint.async_mode": "disabled",
    "metrics.enable_wandb": False,
    "metrics.enable_tensorboard": False,
    "profiling.enable_profiling": False,
    "profiling.enable_memory_snapshot": False,
}


@dataclass(frozen=True)
class Machine:
    """Where the trials run. `memory` is the bytes that one rank can have."""

    device: str
    ranks: int
    memory: int


@dataclass(frozen=True)
class Measurement:
    """`seconds` has the median step of each phase. `peak_flops` is one device's, and NaN for a CPU."""

    seconds: dict[str, float]
    peak_bytes: int
    peak_flops: float


def trial_config(args: list[str], changes: Mapping[str, Any], folder: Path) -> Config:
    """The user's config with these changes, moved to `folder`."""
    registry.install()
    config = load_config(args)
    change_settings(config, {**changes, **APART, "job.dump_folder": str(folder)})
    settle(config)
    return config


class _TimedTrainer(Trainer):
    def __init__(self, config: Config) -> None:
        steps = config.training.steps
        has_bags = config.superposition.schedule(steps).switch_step > 0
        self.last_step = (WARM_UP + TIMED) * (2 if has_bags else 1)
        config.training.steps, config.lr_scheduler.total_steps = (
            max(steps, self.last_step + 1),
            None,
        )
        training = config.training  # the batch size of the run's end is the one to time, and to fit in memory
        training.global_batch_size = batch_sizes(
            training.global_batch_size, training.global_batch_size_from
        ).at(steps)
        training.global_batch_size_from = []
        if config.superposition.bag_size is not None:
            config.superposition.ratio, config.superposition.steps = None, (WARM_UP + TIMED) * has_bags
        super().__init__(config)
        self.times: dict[str, list[float]] = defaultdict(list)
        self.metrics_processor.device_memory_monitor.reset_peak_stats = lambda: None
        if config.validation.enable:  # the one batch that is tried after step 1 shows its memory
            self.validator.should_validate = lambda step: False

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        start = time.perf_counter()
        super().train_step(data_iterator)  # it ends by waiting for the device and for all ranks
        self.times[self.run.schedule.phase(self.step)].append(time.perf_counter() - start)

    def should_continue_training(self) -> bool:
        return self.step < self.last_step

    def measurement(self) -> Measurement:
        if sum(map(len, self.times.values())) < self.last_step:
            raise UsageError(f"The data ended before the {self.last_step} steps that a trial takes.")
        monitor = self.metrics_processor.device_memory_monitor
        peak = torch.tensor(int(monitor.get_peak_stats().max_active_gib * 2**30), device=self.device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        seconds = {phase: statistics.median(times[WARM_UP:]) for phase, times in self.times.items()}
        return Measurement(seconds, int(peak), self.metrics_processor.gpu_peak_flops)


def _machine() -> Machine:
    ranks = int(os.environ["WORLD_SIZE"])
    if cpu.ACTIVE:
        return Machine("CPU", ranks, cpu.host_memory() // int(os.environ["LOCAL_WORLD_SIZE"]))
    gpu = torch.cuda.get_device_properties(0)
    return Machine(gpu.name, ranks, gpu.total_memory)


def _cause(error: BaseException) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return OUT_OF_MEMORY
    if isinstance(error, UsageError | SystemExit):
        return str(error).removeprefix("error: ")
    return f"{type(error).__name__}: {error}".splitlines()[0]


def main(folder: Path, args: list[str]) -> None:
    """Run one rank of a trial."""
    init_logger()
    with suppress(OSError):  # if the host runs out of memory, Linux should end this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    is_first = os.environ["RANK"] == "0"
    try:
        if is_first:
            write_json(folder / MACHINE, asdict(_machine()))
        config = trial_config(args, json.loads((folder / CHANGES).read_text()), folder / "run")
        with closing(_TimedTrainer(config)) as trainer:
            trainer.train()
            result = trainer.measurement()
    except (Exception, SystemExit) as error:
        if not (folder / FAILURE).exists():  # the ranks that fail next only miss this one
            write_whole(folder / FAILURE, _cause(error).encode())
        raise
    if is_first:
        write_json(folder / RESULT, asdict(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
