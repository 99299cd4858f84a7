"""`tst rollback RUN --skip 1200-1250 [--lr-scale 0.5]`"""

import json
import shlex
from pathlib import Path

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.rollback import roll_back
from torchtitan_tst.studies.sweep.queue import refuse_steering


def command(run: Path, /, skip: tuple[str, ...] = (), lr_scale: float = 1.0, to: int | None = None) -> None:
    """After a loss spike: have the run's next launch go back, drop some batches and lower its learning rate.

    Args:
        run: The run's dump folder. If the run is live, it is asked to stop.
        skip: Steps whose batches to drop, as the log numbers them, such as 1200-1250. Several may be given.
        lr_scale: Multiplies the learning rate from the checkpoint on.
        to: The checkpoint to go back to. By default the latest before the first skipped step.
    """
    folder, ranges = RunFolder.open(run), [entry for entries in skip for entry in entries.split(",")]
    refuse_steering(run)
    try:
        rollback = roll_back(folder, to, ranges, lr_scale)
    except OSError as error:
        raise UsageError(f"Cannot write in {run}: {error.strerror}.") from error
    if rollback.replaced_another:
        print("This replaces the rollback that was asked for before, which no launch has done yet.")
    print(f"The next launch of {run} goes back to step {rollback.step:,}.")
    for key, value in rollback.settings.items():
        print(f"From then on, every launch has {key} = {json.dumps(value)}")
    wait = "The run has been asked to stop. When it has, launch" if rollback.stopping else "Launch"
    print(f"{wait} it with its usual command, or with:\n  tst train {shlex.quote(str(folder.launch_config))}")


def main(args: list[str]) -> None:
    """Run `tst rollback` on the arguments that follow its name."""
    parse(command, args=args, prog="tst rollback")
