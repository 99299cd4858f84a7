"""Log tokens apart from positions, and bag loss apart from next-token loss."""

import math
import os
import secrets
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torchtitan.components.metrics import MetricsProcessor, _get_metrics_rank
from torchtitan.tools.logging import logger

from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.folder import WandbRun
from torchtitan_tst.runs.identity import OPTIMIZER_KEYS, SCHEDULING_KEYS
from torchtitan_tst.runs.metrics_file import MetricsFile, last_metrics
from torchtitan_tst.runs.progress import WINDOW, Progress
from torchtitan_tst.runs.progress_bar import ProgressBar


def is_milestone(run: Run, step: int) -> bool:
    """The last step of either phase, which is always logged and validated."""
    return step in (run.schedule.switch_step, run.config.training.steps)


def validates(run: Run, step: int) -> bool:
    """Whether the run validates after this step: every `validation.freq` steps, and at the end of each phase."""
    validation = run.config.validation
    return validation.enable and (step % validation.freq == 0 or is_milestone(run, step))


def keep_wandb_run(run: Run) -> None:
    """Have a restart log to the same wandb run, unless the user names one.

    wandb ignores steps that it has seen, so a change of course starts a new run. The old one would keep its spike.
    """
    if not run.config.metrics.enable_wandb or run.config.metrics.save_for_all_ranks:
        return
    origin, earlier = run.origin, run.folder.wandb_run()
    resumed = origin is not None and not origin.foreign and run.start.step > 0
    restarted = any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("SLURM", "TORCHELASTIC"))
    if earlier and (resumed or restarted):
        for name, value in {"WANDB_PROJECT": earlier.project, "WANDB_TEAM": earlier.entity}.items():
            if value:
                os.environ.setdefault(name, value)
        if not _takes_another_course(run):
            os.environ.setdefault("WANDB_RUN_ID", earlier.id)
    run_id = os.environ.setdefault("WANDB_RUN_ID", secrets.token_hex(6))
    entity = os.environ.get("WANDB_TEAM") or os.environ.get("WANDB_ENTITY")
    run.folder.keep_wandb_run(WandbRun(run_id, os.environ.get("WANDB_PROJECT", "torchtitan"), entity))
    if not {"WANDB_RESUME_FROM", "WANDB_FORK_FROM"} & os.environ.keys():
        os.environ.setdefault("WANDB_RESUME", "allow")


def _takes_another_course(run: Run) -> bool:
    """Whether this launch will log other values for steps that have been logged before."""
    launch = run.folder.launches()[-1]
    redoes_steps = last_metrics(run.folder.path).get("step", 0) > run.start.step
    steers = any(
        key.startswith((*OPTIMIZER_KEYS, "lr_scheduler.", *SCHEDULING_KEYS)) for key in launch.changes
    )
    return launch.rolled_back or (redoes_steps and steers)


def writes_metrics(run: Run) -> bool:
    """Whether this rank keeps metrics.jsonl and the wandb id."""
    return dist.get_rank() == _metrics_rank(run) and not run.config.checkpoint.load_only


def _metrics_rank(run: Run) -> int:
    # TorchTitan forgets that this schedule, too, ends on the first rank.
    if run.config.parallelism.pipeline_parallel_schedule == "DualPipeV":
        return 0
    return _get_metrics_rank(run.dims, run.config)


class Metrics(MetricsProcessor):
    """A mixin for the train spec's metrics processor, whose loggers and memory monitor it uses."""

    def attach(self, run: Run) -> None:
        """Set up the mixin for a run, in place of `__init__`. One rank also gets the run's metrics file."""
        self.run = run
        self.logged_step = run.start.step
        self.sources: list[Callable[[], dict[str, float]]] = []  # called on every rank, at each logged step
        self.file = MetricsFile(run.folder.path, run.start.step) if writes_metrics(run) else None
        self.prints = dist.get_rank() == _metrics_rank(run)
        self.time_last_log = 0.0
        self.recent: deque[dict[str, Any]] = deque(maxlen=WINDOW)  # the lines of this launch's logged steps
        self.bar = ProgressBar() if self.prints and sys.stdout.isatty() else None

    def close_bar(self) -> None:
        """Take the progress bar off the terminal, if there is one."""
        if self.bar:
            self.bar.close()

    def should_log(self, step: int) -> bool:
        """Add to TorchTitan's logged steps the last of each phase, the first of recovery, and each validated step."""
        first_in_recovery = step == self.run.schedule.switch_step + 1
        always = first_in_recovery or is_milestone(self.run, step) or validates(self.run, step)
        return always or super().should_log(step)

    def log(
        self,
        step: int,
        global_avg_loss: float,
        global_max_loss: float,
        grad_norm: float,
        extra_metrics: dict[str, Any] | None = None,
    ) -> None:
        """Send a step's loss, throughput and memory to the loggers, the metrics file and the terminal."""
        run, extra = self.run, extra_metrics or {}
        before, now = run.after(self.logged_step), run.after(step)
        seconds = time.perf_counter() - (self.time_last_log or run.started_at or 0)
        ranks = run.dims.world_size
        tokens_per_second = (now.tokens - before.tokens) / seconds / ranks
        positions_per_second = (now.positions - before.positions) / seconds / ranks
        flops = self.num_flops_per_token * positions_per_second
        mfu = {} if math.isnan(self.gpu_peak_flops) else {"mfu(%)": 100 * flops / self.gpu_peak_flops}
        memory = self.device_memory_monitor.get_peak_stats()
        more = {name: value for source in self.sources for name, value in source().items()}
        phase = run.schedule.phase(step)

        # Stock TorchTitan's curves hold next-token loss only, so they compare with other runs'.
        curve = "loss_metrics/bag" if phase == "superposition" else "loss_metrics/global"
        self.logger.log(
            {
                **extra,
                f"{curve}_avg_loss": global_avg_loss,
                f"{curve}_max_loss": global_max_loss,
                "grad_norm": grad_norm,
                "bag_size": run.schedule.bag_size_at(step),
                "n_tokens_seen": now.tokens,
                "n_positions_seen": now.positions,
                "throughput(tps)": tokens_per_second,
                "throughput(positions/s)": positions_per_second,
                "tflops": flops / 1e12,
                **mfu,
                "time_metrics/end_to_end(s)": seconds / (step - self.logged_step),
                "time_metrics/data_loading(s)": sum(self.data_loading_times) / len(self.data_loading_times),
                "time_metrics/data_loading(%)": 100 * sum(self.data_loading_times) / seconds,
                "memory/max_active(GiB)": memory.max_active_gib,
                "memory/max_active(%)": memory.max_active_pct,
                "memory/max_reserved(GiB)": memory.max_reserved_gib,
                "memory/max_reserved(%)": memory.max_reserved_pct,
                "memory/num_alloc_retries": memory.num_alloc_retries,
                "memory/num_ooms": memory.num_ooms,
                **more,
            },
            step,
        )
        line = {"step": step, "phase": phase, "loss": global_avg_loss, "grad_norm": grad_norm}
        totals = {"tokens": now.tokens, "positions": now.positions, "seconds": round(now.seconds, 4)}
        self.recent.append({**line, "lr": extra.get("lr"), **totals, **more})
        if self.file:
            self.file.write(self.recent[-1])
        if self.prints:
            color, steps = self.color, run.config.training.steps
            progress = Progress.of(step, steps, run.schedule.switch_step, run.batch_sizes, self.recent)
            if self.bar:
                self.bar.show(progress)
            logger.info(
                f"{color.red}step: {step:2}  "
                f"{color.green}{'bag_loss' if phase == 'superposition' else 'loss'}: {global_avg_loss:8.5f}  "
                f"{color.orange}grad_norm: {grad_norm:7.4f}  "
                f"{color.turquoise}memory: {memory.max_reserved_gib:5.2f}GiB({memory.max_reserved_pct:.2f}%)  "
                f"{color.blue}tps: {tokens_per_second:,.0f}  positions/s: {positions_per_second:,.0f}  "
                f"{color.cyan}tflops: {flops / 1e12:,.2f}"
                + "".join(f"  {color.magenta}mfu: {value:.2f}%" for value in mfu.values())
                + f"{color.reset}  {progress}"
            )
        self.logged_step = step
        self.data_loading_times.clear()
        self._restart_clock()

    def log_validation(self, loss: float, step: int, extra_metrics: dict[str, Any] | None = None) -> None:
        """Log the held-out loss, and restart the clock so that validation does not count against throughput."""
        values = {"loss": loss, **(extra_metrics or {})}
        self.logger.log({f"validation_metrics/{name}": value for name, value in values.items()}, step)
        if self.file:
            self.file.write({"step": step, **{f"val_{name}": value for name, value in values.items()}})
        if self.prints:
            shown = "  ".join(f"{name}: {value:7.4f}" for name, value in values.items())
            logger.info(f"{self.color.yellow}validate step: {step:2}  {shown}{self.color.reset}")
        self._restart_clock()

    def _restart_clock(self) -> None:
        self.time_last_log = time.perf_counter()
        self.device_memory_monitor.reset_peak_stats()
