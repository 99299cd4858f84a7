"""Time the config as it is, search for faster settings, write the best, and say what was gained."""

import json
import math
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml import low_precision, registry
from torchtitan_tst.hosts.titan_toml.config import flag_settings, load_config, setting
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.hosts.titan_toml.trial import OUT_OF_MEMORY
from torchtitan_tst.runs.identity import replaced_by
from torchtitan_tst.superposition.loss import default_chunk
from torchtitan_tst.tuning.config_file import check_destination, write_tuned
from torchtitan_tst.tuning.search import KEYS, MICROBATCH, Search, Settings, Space
from torchtitan_tst.tuning.trials import KILLED, TOO_FULL, Outcome, OutOfTime, Trials

CONVERTERS = {"float8": low_precision.FLOAT8, "mxfp8": low_precision.MXFP8}
NO_ROOM = (OUT_OF_MEMORY, TOO_FULL, KILLED, "The tables do not fit")


def tune(
    config: Path, flags: list[str], out: Path, *, minutes: float, nproc: int | None, precision: str | None
) -> None:
    """Write to `out` the fastest form of `config` and `flags` that `minutes` of trials find."""
    registry.install()
    args, console = (
        [f"--job.config_file={config}", *flags],
        Console(markup=False, highlight=False, soft_wrap=True),
    )
    given, from_flags = load_config(args), flag_settings(config, flags)
    from_flags = dict.fromkeys(replaced_by(from_flags)) | from_flags
    source, start = config.read_text("utf-8-sig"), {key: setting(given, key) for key in KEYS}
    check_destination(config, out)

    def show(outcome: Outcome) -> None:
        result = outcome.failure or (outcome.speed and f"{outcome.speed.step_seconds:.4g} s a step")
        console.print(f"{_as_text(_changed(outcome.settings, start)) or 'As it is'}: {result}")

    # Beside the result, which is more likely than /tmp to be on a file system that all machines share.
    with tempfile.TemporaryDirectory(
        prefix=".tst-tune-", dir=out.parent, ignore_cleanup_errors=True
    ) as scratch:
        trials = Trials(args, nproc, Path(scratch).absolute(), minutes, show)
        untuned = _time_untuned(trials, start)
        run = trials.plan(start)
        trials.fixed = _what_follows_the_microbatch(run)
        seconds = None if untuned.failure or not untuned.speed else untuned.speed.step_seconds
        search = Search(_space(run, start, trials.machine.device, precision), trials, seconds)
        try:
            search.run()
        except (OutOfTime, KeyboardInterrupt):
            console.print("Stopped before all settings were tried. More --minutes may find faster ones.")
    if search.best is None:
        raise UsageError("No settings that were tried fit in memory. Use more GPUs, or raise --minutes.")

    changes = _changed(search.best, start)
    machine = f"{trials.machine.ranks} × {trials.machine.device}"
    write_tuned(source, from_flags | (trials.fixed if MICROBATCH in changes else {}) | changes, machine, out)
    tuned = next(outcome for outcome in trials.outcomes if outcome.settings == search.best)
    console.print(f"\nOn {machine}:", _summary(untuned, tuned, trials.machine.device))
    console.print(f"Wrote {out}, with {_as_text(changes) or 'no change: nothing was clearly faster'}.")


def _time_untuned(trials: Trials, start: Settings) -> Outcome:
    try:
        untuned = trials.measure(start)
    except OutOfTime:
        raise UsageError("The time ran out before the config itself was timed. Raise --minutes.") from None
    if untuned.failure and not untuned.failure.startswith(NO_ROOM):
        raise UsageError(f"The config does not run as it is: {untuned.failure}")
    return untuned


def _what_follows_the_microbatch(run: Run) -> Settings:
    """Settings that default to the microbatch or a multiple of it, and must not change with it."""
    fixed: Settings = {"training.global_batch_size": run.configured_batch_size}
    validation = run.config.validation
    if validation.enable and validation.steps != -1:
        keys = ("enable", "freq", "local_batch_size", "seq_len")
        fixed |= {f"validation.{key}": getattr(validation, key) for key in keys}
    return fixed


def _space(run: Run, start: Settings, device: str, precision: str | None) -> Space:
    return Space(
        start=start,
        sequences=math.gcd(*run.batch_sizes.values) // (run.dims.dp_replicate * run.dims.dp_shard),
        seq_len=run.config.training.seq_len,
        default_chunk=default_chunk(run.model_args.dim, on_gpu=device != "CPU"),
        has_fsdp=run.dims.fsdp_enabled,
        has_tables=bool(run.start.stem) and device != "CPU",
        converter=precision and CONVERTERS[precision],
    )


def _changed(settings: Settings, start: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value != start[key]}


def _as_text(settings: Settings) -> str:
    return ", ".join(f"{key} = {'unset' if v is None else json.dumps(v)}" for key, v in settings.items())


def _summary(untuned: Outcome, tuned: Outcome, device: str) -> Table:
    hours = "Rank-hours" if device == "CPU" else "GPU-hours"
    table = Table("", "Tokens/s", "MFU", "Peak memory", f"{hours} of the run", "Against untuned", box=None)
    for name, outcome in (("Untuned", untuned), ("Tuned", tuned)):
        if (speed := outcome.speed) is None:
            table.add_row(name, "–", "–", "did not fit", "–", "–")
            continue
        table.add_row(
            name,
            f"{speed.tokens_per_second:,.0f}",
            "–" if speed.mfu is None else f"{speed.mfu:.1%}",
            f"{speed.peak_bytes / 2**30:,.2f} GiB",
            f"{speed.device_hours:,.0f}" if speed.device_hours >= 100 else f"{speed.device_hours:.3g}",
            f"{untuned.speed.step_seconds / speed.step_seconds:.2f}×" if untuned.speed else "–",
        )
    return table
