"""`tst status RUN... [--json]`"""

import json as json_module
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.readable import printable, show_count
from torchtitan_tst.runs.folder import find_runs
from torchtitan_tst.runs.progress import Progress
from torchtitan_tst.runs.status import Status, read_status

EVENTS_SHOWN = 10


def command(runs: list[Path], /, json: bool = False) -> None:
    """Show where runs stand: their state, losses, speed, time left, checkpoints and last error.

    Args:
        runs: Dump folders, or folders of them such as a sweep's.
        json: Print a JSON list with one object for each run.
    """
    if not runs:
        raise UsageError("Name at least one run's dump folder, or a sweep's folder.")
    statuses = [read_status(folder) for folder in find_runs(runs)]
    if json:
        print(json_module.dumps([asdict(status) for status in statuses], indent=1))
    else:
        print("\n\n".join("\n".join(map(printable, _lines(status))) for status in statuses))


def _lines(status: Status) -> Iterator[str]:
    progress = Progress(status.share_done, status.seconds_to_switch, status.seconds_left)
    waiting = " once it trains again" if progress.seconds_left and status.state != "running" else ""
    rows = {"Step": [f"{status.step:,} of {status.steps:,}: {progress}{waiting}"]}
    if status.phase:
        switch = f" (the switch is after step {status.switch_step:,})" if status.switch_step else ""
        rows["Phase"] = [status.phase.replace("_", "-") + switch]
        rows["Bag loss" if status.phase == "superposition" else "Loss"] = [f"{status.loss:.4f}"]
    if status.val_step:
        rows["Held-out loss"] = [f"{status.val_loss:.4f}, at step {status.val_step:,}"]
    if status.tokens:
        speed = f", at {status.tokens_per_second:,.0f} a second" if status.tokens_per_second else ""
        rows["Tokens"] = [show_count(status.tokens) + speed]
    rows["Checkpoints"] = [", ".join(map(str, status.checkpoints)) or "none"]
    if status.last_error:
        when = [f"({status.last_error_time})"] if status.last_error_time else []
        rows["Last error"] = [*status.last_error.splitlines(), *when]
    earlier = ["… (--json has them all)"] if len(status.history) > EVENTS_SHOWN else []
    rows |= {"Asked to": status.pending, "History": earlier + status.history[-EVENTS_SHOWN:]}
    yield f"{status.run}: {status.state}"
    for title, lines in rows.items():
        yield from (f"  {'' if number else title:<15}{line}" for number, line in enumerate(lines))


def main(args: list[str]) -> None:
    """Run `tst status` on the arguments that follow its name."""
    parse(command, args=args, prog="tst status")
