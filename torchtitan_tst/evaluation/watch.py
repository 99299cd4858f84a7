"""Score each checkpoint of a run as it appears, from a job of its own."""

import gc
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torchtitan_tst.errors import UsageError
from torchtitan_tst.evaluation.evaluate import scored_steps
from torchtitan_tst.runs.folder import DESCRIPTION, RunFolder
from torchtitan_tst.runs.status import read_status

POLL_SECONDS = 5


def watch(
    run: Path,
    tasks: Sequence[str],
    score: Callable[[int], object],
    patience: float,
    limit: int | None = None,
) -> None:
    """Until the run has finished, `score(step)` each checkpoint after the switch that has no scores on `tasks`.

    A run that has not begun, or waits in a queue, is waited for for `patience` seconds. `limit` is that of `score`.
    """
    last_alive = time.monotonic()
    lost: set[int] = set()
    while True:
        status = read_status(run) if (run / DESCRIPTION).exists() else None
        if status:
            folder = RunFolder.open(run)
            scored = scored_steps(folder, tasks, limit) | lost
            if due := [
                step for step in status.checkpoints if step > status.switch_step and step not in scored
            ]:
                if not _score(folder, due[0], score):
                    lost.add(due[0])
                last_alive = time.monotonic()
                continue
            lost &= set(status.checkpoints)
            if status.state == "finished" and not status.pending:
                return print(
                    f"{run} has finished, and each of its checkpoints after the switch has its scores."
                )
        if status and status.state == "running":
            last_alive = time.monotonic()
        if time.monotonic() - last_alive >= patience:
            state = f"is {status.state}" if status else "has not begun"
            raise UsageError(
                f"{run} {state}, and --patience has run out. The same command goes on from here."
            )
        time.sleep(min(POLL_SECONDS, patience))


def _score(folder: RunFolder, step: int, score: Callable[[int], object]) -> bool:
    """False if the run took the checkpoint away before it had been read."""
    launches = len(folder.launches())
    print(f"Scoring step {step}.", flush=True)
    try:
        score(step)
    except Exception:
        if step in folder.saved_steps():
            raise
        print(f"warning: The run removed step {step} before it was scored.", file=sys.stderr)
        return False
    finally:
        gc.collect()  # the model, which has reference cycles, must go before the next one comes
    if any(launch.first_step <= step and not launch.live for launch in folder.launches()[launches:]):
        folder.set_scores_aside(step - 1)  # the run has rolled back meanwhile
    return True
