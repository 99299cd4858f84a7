"""The `[evaluation]` section: checked before a run starts, and carried out when it ends.

Scoring is a `tst eval` process of its own, so no crash in it can make a finished run look failed.
"""

import shlex
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan_tst.runs import stop
from torchtitan_tst.runs.folder import RunFolder

if TYPE_CHECKING:  # it imports torch, and a launcher must be listening for signals sooner than that
    from torchtitan_tst.runs.sections import Evaluation

BACKGROUND_LOG = "scoring.log"


def check(section: "Evaluation") -> None:
    """A misspelled task should not wait for the end of the run."""
    from torchtitan_tst.evaluation.evaluate import find_tasks

    find_tasks(section.tasks, Path(section.data_dir) if section.data_dir else None)


def scoring_command(folder: RunFolder, section: "Evaluation", tables: str, *, wandb: bool) -> list[str]:
    """The command that scores the last checkpoint. It is empty if there is none, or it has its scores."""
    saved = folder.saved_steps()
    if not section.tasks or not saved or max(saved) in folder.score_files():
        return []
    options = asdict(section) | {
        "tasks": ",".join(section.tasks),
        "data_dir": Path(section.data_dir).absolute() if section.data_dir else None,
        "tables": tables,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    if wandb and folder.wandb_run():
        flags.append("--wandb")
    return ["tst", "eval", str(folder.path.absolute()), *flags]


def score(command: list[str], seconds: float | None = None) -> None:
    """Run `scoring_command`'s command until it ends, a signal comes or `seconds` pass. A failure is only reported."""
    print(f"The run has finished and is saved. Scoring it: {shlex.join(command)}", flush=True)
    process = subprocess.Popen(
        _in_this_python(command), preexec_fn=lambda: stop.signal_when_parent_dies(signal.SIGKILL)
    )
    signals = [number for number in stop.SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    with process, stop.handling(signals, lambda *args: process.terminate()):
        try:
            if code := process.wait(seconds):
                how = f"was ended by signal {-code}" if code < 0 else f"failed with status {code}"
                say_unscored(command, f"scoring {how}")
        except subprocess.TimeoutExpired:
            process.kill()
            say_unscored(command, "the job's time ran out")


def score_in_background(command: list[str], folder: RunFolder) -> None:
    """Start `scoring_command`'s command as a process that outlives this one and its torchrun."""
    log = folder.path / BACKGROUND_LOG
    try:
        with log.open("ab") as output:
            process = subprocess.Popen(
                _in_this_python(command),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    except OSError as error:
        say_unscored(command, f"scoring could not start ({error})")
        return
    print(
        f"The run has finished and is saved. Process {process.pid} scores it in the background, and logs to {log}. "
        f"A scheduler may end that process with the job. Then, to score it:\n  {shlex.join(command)}",
        flush=True,
    )


def _in_this_python(command: list[str]) -> list[str]:
    return [sys.executable, "-m", "torchtitan_tst", *command[1:]]


def say_unscored(command: list[str], why: str) -> None:
    """Tell the user that the scores are missing, and how to get them."""
    print(
        f"warning: The run has finished and is saved, but it has no scores: {why}. To score it:\n"
        f"  {shlex.join(command)}",
        file=sys.stderr,
        flush=True,
    )
