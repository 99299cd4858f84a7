"""`tst eval MODEL --tasks a,b`"""

import tyro

from torchtitan_tst.hub.options import Loading, Scoring


def command(
    model: str,
    /,
    tasks: list[str],
    scoring: tyro.conf.OmitArgPrefixes[Scoring],
    loading: tyro.conf.OmitArgPrefixes[Loading],
) -> None:
    """Score a model with lm-eval.

    Args:
        model: A run folder, an export, or a model's name on the hub.
        tasks: lm-eval's tasks, groups or patterns, or the papers' suites: tst, stem, stem-midtraining and
            stem-long-context. Commas or spaces go between them.
    """
    from torchtitan_tst.evaluation.evaluate import evaluate

    evaluate(model, tasks, loading, **vars(scoring))


def main(args: list[str]) -> None:
    """Run `tst eval` on the arguments that follow its name."""
    tyro.cli(command, args=args, prog="tst eval")
