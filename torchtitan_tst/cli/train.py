"""`tst train run.toml [--nproc N] [--section.key value ...]`"""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from torchtitan_tst.errors import UsageError
from torchtitan_tst.launcher import launch


@dataclass
class Train:
    """Train on this machine. Further --section.key value flags replace the file's settings."""

    config: tyro.conf.Positional[Path]
    """The run's TOML file."""

    nproc: int | None = None
    """Ranks to start. Unset: one for each GPU, or one on the CPU."""


def main(args: list[str]) -> None:
    options, overrides = tyro.cli(Train, args=args, prog="tst train", return_unknown_args=True)
    if not options.config.is_file():
        raise UsageError(f"There is no config file {options.config}.")
    if options.nproc is not None and options.nproc < 1:
        raise UsageError("--nproc must be at least 1.")
    with launch([f"--job.config_file={options.config}", *overrides], options.nproc) as process:
        pass
    sys.exit(process.returncode)
