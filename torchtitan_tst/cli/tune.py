"""`tst tune run.toml --out tuned.toml [--minutes N] [--section.key value ...]`"""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.allocation import interrupt_on_signals


@dataclass
class Tune:
    """Time a few steps of each candidate config, here or on this SLURM allocation, and write the fastest.

    Further --section.key value flags replace the file's settings, and are written too.
    """

    config: tyro.conf.Positional[Path]
    """The run's TOML file."""

    out: Path
    """Where to write the tuned config."""

    minutes: float = 20
    """Stop after this long, with the best so far."""

    nproc: int | None = None
    """Ranks to start on each machine. Unset: one for each GPU, or one on the CPU."""

    precision: Literal["float8", "mxfp8"] | None = None
    """Also try this for the blocks' linear layers. Unlike all else that is tried, it changes the loss."""


def main(args: list[str]) -> None:
    """Parse the flags of `tst tune`, then search for the config's fastest speed settings."""
    options, flags = parse(Tune, args=args, prog="tst tune", return_unknown_args=True)
    if not 0 < options.minutes < math.inf:
        raise UsageError("--minutes must be above 0.")
    if options.nproc is not None and options.nproc < 1:
        raise UsageError("--nproc must be at least 1.")
    interrupt_on_signals()
    from torchtitan_tst.tuning.tune import tune

    logging.disable(logging.WARNING)  # planning each candidate would repeat them
    tune(
        options.config,
        flags,
        options.out,
        minutes=options.minutes,
        nproc=options.nproc,
        precision=options.precision,
    )
