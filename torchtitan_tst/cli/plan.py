"""`tst plan run.toml --gpus 64 [--section.key value ...]`"""

import logging
from dataclasses import dataclass
from pathlib import Path

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.readable import show_bytes
from torchtitan_tst.runs.plan import B200_GIB

GIB = 2**30


@dataclass
class Plan:
    """Check a config and show what its run needs. Further --section.key value flags replace its settings."""

    config: tyro.conf.Positional[Path]
    """The run's TOML file."""

    gpus: int = 1
    """Ranks in the run, over all machines."""

    gpu_memory: float = B200_GIB
    """GiB on each GPU. The default is a B200's."""


def main(args: list[str]) -> None:
    """Dry-run a config, and print its run's model size, schedule, layout, data and estimated memory."""
    options, overrides = parse(Plan, args=args, prog="tst plan", return_unknown_args=True)
    from rich.console import Console
    from rich.table import Table

    from torchtitan_tst import plugin  # noqa: F401
    from torchtitan_tst.hosts.titan_toml.config import load_config, run_folder, setting
    from torchtitan_tst.hosts.titan_toml.dry_run import dry_run
    from torchtitan_tst.hosts.titan_toml.model.memory import on_device
    from torchtitan_tst.runs.identity import SCHEDULING_KEYS
    from torchtitan_tst.runs.origin import finished_step

    logging.getLogger().setLevel(logging.ERROR)
    launch = [f"--job.config_file={options.config}", *overrides]
    config = load_config(launch)
    if step := finished_step(run_folder(config), config.checkpoint, config.training.steps):
        return print(
            f"{config.job.dump_folder} has already finished, at step {step}. A launch would do nothing."
        )
    plan = dry_run(launch, options.gpus, int(options.gpu_memory * GIB))
    run, dims, training = plan.run, plan.run.dims, plan.run.config.training
    end = run.after(max(training.steps, run.start.step))
    degrees = {name: getattr(dims, name) for name in ("dp_replicate", "dp_shard", "cp", "tp", "pp", "ep")}
    on_gpu = on_device(plan.memory) / GIB

    table = Table.grid(padding=(0, 2))
    table.add_row("Model", f"{run.config.model.name} {run.config.model.flavor}: {plan.sizes}")
    if run.start.stem:
        table.add_row("Tables", f"layers {run.start.stem['layers']}, mode {run.start.stem['mode']}")
    table.add_row("Schedule", run.describe_schedule())
    for key in SCHEDULING_KEYS:
        if entries := setting(run.config, key):
            table.add_row("", f"{key}: {'; '.join(entries)}")
    if run.origin:
        table.add_row("Start", f"after step {run.start.step:,}, from {run.origin.saved.path}")
    table.add_row("Layout", ", ".join(f"{name} {n}" for name, n in degrees.items() if n > 1) or "one rank")
    batch = " then ".join(f"{size * training.seq_len:,}" for size in run.batch_sizes_ahead)
    table.add_row("Step", f"{batch} positions, in up to {run.most_microbatches} microbatch(es) a rank")
    table.add_row("Length", run.describe_length())
    table.add_row("FLOPs", f"{plan.sizes.flops_per_position * end.positions:.3g}")
    table.add_row("Data", "\n".join(plan.data) or "not checked")
    assumed = ", on a B200. Give --gpu-memory for another" if options.gpu_memory == B200_GIB else ""
    table.add_row(
        "Memory a GPU",
        f"about {show_bytes(on_gpu * GIB)} of {options.gpu_memory:g} GiB (an estimate){assumed}",
    )
    for use, size in plan.memory.items():
        table.add_row("", f"{show_bytes(size):>12}  {use}")
    if on_gpu > options.gpu_memory:
        table.add_row("", "Lower training.local_batch_size, or set activation_checkpoint.mode.")
    Console(markup=False, highlight=False, emoji=False).print(table)
    if run.config.evaluation.tasks and not plan.problems:
        from torchtitan_tst.evaluation import after_training

        after_training.check(run.config.evaluation)
    if plan.problems:
        raise UsageError("\n".join(plan.problems))
