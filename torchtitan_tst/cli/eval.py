"""`tst eval MODEL --tasks a,b`"""

from pathlib import Path

import tyro

from torchtitan_tst.hub.options import Loading


def command(
    model: str,
    /,
    tasks: list[str],
    loading: tyro.conf.OmitArgPrefixes[Loading],
    data_dir: Path | None = None,
    limit: int | None = None,
    num_fewshot: int | None = None,
    batch_size: int = 8,
    max_length: int | None = None,
    out: Path | None = None,
    wandb: bool = False,
) -> None:
    """Score a model with lm-eval.

    Args:
        model: A run folder, an export, or a model's name on the hub.
        tasks: lm-eval's tasks, groups or patterns, or the papers' suites: tst, stem, stem-midtraining and
            stem-long-context. Commas or spaces go between them.
        data_dir: Read the tasks' data from TASK/SPLIT.jsonl.gz in this folder, not from the hub.
        limit: Examples to score in each task. By default all.
        num_fewshot: Examples in each prompt. By default the task's own number.
        batch_size: Texts scored at once.
        max_length: Longer texts lose their start. By default the model's context.
        out: A new file for lm-eval's results JSON. For a run, by default RUN_DIR/eval/step-N.json.
        wandb: Also log the scores to the run's wandb run.
    """
    options = dict(locals())
    from torchtitan_tst.evaluation.evaluate import evaluate

    evaluate(**options)


def main(args: list[str]) -> None:
    """Run `tst eval` on the arguments that follow its name."""
    tyro.cli(command, args=args, prog="tst eval")
