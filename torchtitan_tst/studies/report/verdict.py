"""What a report opens with: its result in a few sentences, and what was compared."""

import math
from collections.abc import Iterable

from torchtitan_tst.readable import show_count
from torchtitan_tst.runs.plan import FEWEST_TST_STEPS
from torchtitan_tst.studies.recipe import STEPS, SWITCH
from torchtitan_tst.studies.report.compare import Group, Study, equal_steps, speed_up
from torchtitan_tst.studies.report.estimates import Estimate


def verdict(study: Study) -> list[str]:
    """Which run did best against its baseline, whether that stands out from the seeds' spread, and any warning."""
    gaps = [(group, gap) for group in study.groups if (gap := equal_steps(group))]
    if gaps:
        sentences = _best(*min(gaps, key=lambda pair: pair[1].mean))
    elif any(group.runs for group in study.groups):
        best = min(
            (group for group in study.groups if group.runs), key=lambda group: group.final("loss").mean
        )
        sentences = [
            f"The lowest held-out loss is {best.final('loss').mean:.4f}, of [{best.label}].",
            "No run has a finished baseline of as many steps, so this does not say whether a method pays.",
        ]
    else:
        sentences = ["No run has finished, so there is no verdict yet."]
    with_bags = [group.recipe[STEPS] for group in study.groups if group.recipe[SWITCH]]
    if with_bags and max(with_bags) < FEWEST_TST_STEPS:
        sentences.append(
            f"Warning: this pilot is too short to judge TST. Its longest TST run has {max(with_bags):,} steps, and no "
            f"gain has been reported under {FEWEST_TST_STEPS:,}."
        )
    return sentences


def _best(group: Group, gap: Estimate) -> list[str]:
    seeds, size = len(gap.samples), f"{abs(gap.mean):.4f}"
    if gap.mean >= 0:
        sentences = [
            f"No run beats its baseline at equal steps. The nearest is [{group.label}], {size} behind."
        ]
    else:
        sentences = [
            f"At equal steps, [{group.label}] does best: its held-out loss is {size} below its baseline's."
        ]
    if gap.spread is None:
        sentences.append("That is one seed, so it may be chance.")
    else:
        is_clear = abs(gap.mean) > 2 * gap.spread / math.sqrt(seeds)
        sentences.append(
            f"Over {seeds} seeds, that is {'more' if is_clear else 'less'} than two standard errors."
        )
    for cost, name in (("flops", "FLOPs"), ("seconds", "wall time")):
        if gap.mean < 0 and isinstance(factor := speed_up(group, cost), Estimate) and not factor.sides:
            sentences.append(f"To reach that loss, a baseline takes {factor.mean:.2f}× the {name}.")
    return sentences


def compared(study: Study) -> dict[str, str]:
    """The model, data, hardware and versions of the runs. Where they differ, each is named."""
    runs = [run for group in study.groups for run in (*group.runs, *group.unfinished)]
    descriptions = [run.description for run in runs]
    return {
        "Model": _distinct(
            f"{each.model_name}, width {each.model_args['dim']:,}, {each.model_args['n_layers']} layers, "
            f"sequences of {each.seq_len:,}"
            for each in descriptions
        ),
        "Training data": _distinct(
            _names(each.settings, "data.train", "training.dataset")
            + (f" ({show_count(tokens)} tokens)" if (tokens := each.values["train_tokens"]) else "")
            for each in descriptions
        ),
        "Held-out data": _distinct(
            _names(each.settings, "data.validation", "validation.dataset") for each in descriptions
        ),
        "Hardware": _distinct(run.hardware for run in runs),
        "Versions": _distinct(
            ", ".join(f"{name} {number}" for name, number in each.values.get("versions", {}).items())
            or "not recorded"
            for each in descriptions
        ),
    }


def _names(settings: dict, ours: str, stock: str) -> str:
    return ", ".join(settings[ours]) or settings[stock]


def _distinct(texts: Iterable[str], most: int = 4) -> str:
    distinct = list(dict.fromkeys(texts))
    return "; ".join(distinct[:most]) + (f"; and {len(distinct) - most} more" if len(distinct) > most else "")
