"""`tst doctor [--dump-folder outputs] [--nproc N]`"""

import sys
from dataclasses import dataclass
from pathlib import Path

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.allocation import interrupt_on_signals


@dataclass
class Doctor:
    """Check that this machine, or this SLURM allocation, can train. Exits with 1 if it cannot."""

    dump_folder: Path = Path("outputs")
    """Where your runs will write. The checks use a temporary folder inside it."""

    nproc: int | None = None
    """Ranks to start on each machine. Unset: one for each GPU, or two on the CPU."""


def main(args: list[str]) -> None:
    """Parse the flags of `tst doctor` and run its checks. Exit with 1 if they do not pass."""
    options = parse(Doctor, args=args, prog="tst doctor")
    if options.nproc is not None and options.nproc < 1:
        raise UsageError("--nproc must be at least 1.")
    interrupt_on_signals()
    from torchtitan_tst.doctor.report import examine

    sys.exit(0 if examine(options.dump_folder, options.nproc) else 1)
