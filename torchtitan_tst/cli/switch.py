"""`tst switch RUN`"""

from pathlib import Path

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.data.loading.skips import Skips
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.rollback import SKIPS
from torchtitan_tst.runs.status import read_status
from torchtitan_tst.runs.steering import Steering
from torchtitan_tst.studies.sweep.queue import refuse_steering


def command(run: Path, /) -> None:
    """End superposition now. A live run needs no restart, and a stopped one switches when it is launched again.

    Args:
        run: The run's dump folder.
    """
    status, folder = read_status(run), RunFolder.open(run)
    refuse_steering(run)
    rollback = Steering.read(folder).pending_rollback
    is_live = status.state == "running" and not rollback
    step = status.step if is_live else max(status.checkpoints, default=0)  # from which it will go on
    if rollback and rollback.roll_back_to is not None:
        step = rollback.roll_back_to
    if not status.switch_step:
        raise UsageError(f"{run} does not use superposition.")
    if step >= status.switch_step:
        raise UsageError(f"{run} is past its switch, which came after step {status.switch_step:,}.")
    description = folder.description()
    assert description is not None
    settings = {**description.settings, **(rollback.now if rollback else {})}
    if (gap := Skips(settings[SKIPS]).last_gap) > step + 1:
        wait = " Or give this once it has passed that step." if gap < status.switch_step else ""
        raise UsageError(
            f"{run} drops batches at step {gap:,}, and after an earlier switch it would drop others. To switch all "
            f"the same, set superposition.steps in its config, in place of any superposition.ratio.{wait}"
        )
    try:
        folder.switch_file.touch()
    except OSError as error:
        raise UsageError(f"Cannot write in {run}: {error.strerror}.") from error
    if is_live:
        print(f"{run} will take one more step with bags, and then switch. Its config needs no change.")
    else:
        print(f"Launch {run} again, with its usual command. It will switch after step {step + 1:,}.")
    print(f"It keeps its {status.steps:,} steps, so it will read fewer tokens than planned.")


def main(args: list[str]) -> None:
    """Run `tst switch` on the arguments that follow its name."""
    parse(command, args=args, prog="tst switch")
