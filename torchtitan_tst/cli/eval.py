"""`tst eval MODEL --tasks a,b [--watch]`"""

from dataclasses import replace
from pathlib import Path

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.options import Loading, Scoring


def command(
    model: str,
    /,
    tasks: list[str],
    scoring: tyro.conf.OmitArgPrefixes[Scoring],
    loading: tyro.conf.OmitArgPrefixes[Loading],
    watch: bool = False,
    patience: float = 60,
) -> None:
    """Score a model with lm-eval.

    Args:
        model: A run folder, an export, or a model's name on the hub.
        tasks: lm-eval's tasks, groups or patterns, or the papers' suites: tst, stem, stem-midtraining and
            stem-long-context. Commas or spaces go between them.
        watch: Score each checkpoint of a run that lacks these scores, and each new one, until the run has finished.
        patience: With --watch, the minutes to wait for a run that is not training, as when it is in a queue.
    """
    from torchtitan_tst.evaluation.evaluate import evaluate, find_tasks
    from torchtitan_tst.evaluation.watch import watch as watch_run

    if not watch:
        evaluate(model, tasks, loading, **vars(scoring))
        return
    if loading.step is not None or loading.edits or scoring.out:
        raise UsageError(
            "--watch scores every checkpoint as it is, in the run's folder. Remove --step, --edits and --out."
        )
    if scoring.wandb:
        raise UsageError("--watch cannot log to a wandb run that the trainer is writing to. Remove --wandb.")
    if not patience >= 0:
        raise UsageError("--patience must be 0 or more.")
    _, names = find_tasks(tasks, scoring.data_dir)

    def score(step: int) -> None:
        evaluate(model, tasks, replace(loading, step=step), **vars(scoring))

    watch_run(Path(model), names, score, 60 * patience, scoring.limit)


def main(args: list[str]) -> None:
    """Run `tst eval` on the arguments that follow its name."""
    parse(command, args=args, prog="tst eval")
