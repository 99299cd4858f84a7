"""A report's tables, as plain text that the terminal, Markdown and the page each lay out."""

from dataclasses import dataclass, field
from statistics import fmean

from torchtitan_tst.readable import show_count
from torchtitan_tst.studies.recipe import BAG, SEEDS, STEPS, SWITCH, differences, ratio
from torchtitan_tst.studies.report.compare import Group, Study, equal_cost, equal_steps, roi, speed_up
from torchtitan_tst.studies.report.estimates import Estimate
from torchtitan_tst.studies.report.labels import Labels


@dataclass(frozen=True)
class Table:
    """A titled table of text, in which a heat map's cells also have shades."""

    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    shades: dict[tuple[int, int], float] = field(default_factory=dict)  # by row and column: 0 best, 1 worst


def summary(study: Study) -> list[Table]:
    """The tables that have any rows."""
    tables = [make(study.groups) for make in (_results, _comparisons, _held_out, _scores)]
    return [table for table in tables if table.rows]


def _results(groups: list[Group]) -> Table:
    rows = []
    for group in groups:
        sizes = (group.runs or group.unfinished)[0].sizes
        figures = [""] * 4
        if group.runs:
            figures = [
                group.final("loss").text(".4f"),
                f"{group.final('flops').mean:.3g}",
                show_count(group.final("tokens").mean, 4),
                group.final("seconds").text(",.1f" if group.final("seconds").mean < 100 else ",.0f"),
            ]
        name = group.label
        if group.unfinished:
            name += f" [{len(group.unfinished)} unfinished]"
        if not group.decayed:
            name += " [LR not decayed]"
        rows.append([name, f"{group.recipe[STEPS]:,}", *figures, show_count(sizes["total"], 4)])
    return Table(
        "Results",
        "Mean ± standard deviation over n seeds. Unfinished runs count in no figure.",
        ["Run", "Steps", "Held-out loss", "FLOPs", "Tokens", "Seconds", "Parameters"],
        rows,
    )


def _comparisons(groups: list[Group]) -> Table:
    rows = [
        [
            group.label,
            _text(equal_steps(group), "+.4f"),
            *(_text(equal_cost(group, cost), "+.4f") for cost in ("flops", "tokens")),
            *(_text(speed_up(group, cost), ".2f", "×") for cost in ("flops", "seconds")),
        ]
        for group in groups
        if group.runs and group.baselines
    ]
    return Table(
        "Against the baseline",
        "Δ is the loss less the baseline's, so below 0 is better. A speed-up is what a baseline spends to "
        "reach the same loss, over what the run spent. Seeds are paired unless marked.",
        ["Run", "Δ, equal steps", "Δ, equal FLOPs", "Δ, equal data", "Speed-up, FLOPs", "Speed-up, time"],
        rows,
    )


def _held_out(groups: list[Group]) -> Table:
    names = list(dict.fromkeys(name for group in groups for run in group.runs for name in run.held_out))
    rows = []
    for group in groups:
        columns = [[run.held_out[name] for run in group.runs if name in run.held_out] for name in names]
        if any(columns[1:]):
            rows.append(
                [group.label, *(Estimate.of(values).text(".4f") if values else "" for values in columns)]
            )
    titles = [name.partition("/") for name in names]
    return Table(
        "Held-out data",
        "At the last step, for all of it and for each entry of data.validation. Unlike the loss, bits per byte of "
        "text can be compared across tokenizers.",
        ["Run", *(f"{entry or 'All'}: {metric.replace('_', ' ')}" for metric, _, entry in titles)],
        rows,
    )


def _scores(groups: list[Group]) -> Table:
    scored = [(group, runs) for group in groups if (runs := [run for run in group.runs if run.scores])]
    tasks = sorted({task for _, runs in scored for run in runs for task in run.scores})
    common = [task for task in tasks if all(task in run.scores for _, runs in scored for run in runs)]
    rows = []
    for group, runs in scored:
        columns = [[run.scores[task] for run in runs if task in run.scores] for task in tasks]
        means = [fmean(run.scores[task] for task in common) for run in runs if common]
        cells = [Estimate.of(values).text(".1f") if values else "" for values in (*columns, means)]
        rows.append([group.label, *cells, _text(roi(group), ".2f")])
    return Table(
        "lm-eval",
        "Per cent, at the last step. The mean is over the tasks that every row has. ROI is mean accuracy "
        "over training FLOPs, relative to the baseline of as many steps.",
        ["Run", *tasks, "Mean", "ROI"],
        rows,
    )


def heat_maps(study: Study) -> list[Table]:
    """One for each set of runs that differ only in bag size and ratio."""
    families: list[list[Group]] = []
    for group in study.groups:
        if group.runs and group.recipe[SWITCH]:
            kin = [f for f in families if not differences(f[0].recipe, group.recipe, (*SEEDS, BAG, SWITCH))]
            if kin:
                kin[0].append(group)
            else:
                families.append([group])
    return [_heat_map(family, study.labels) for family in families if len(family) > 1]


def _heat_map(family: list[Group], labels: Labels) -> Table:
    bags = sorted({group.recipe[BAG] for group in family})
    ratios = dict(sorted((group.recipe[SWITCH], ratio(group.recipe)) for group in family))
    gaps = [gap for group in family if (gap := equal_steps(group))]
    against = len(gaps) == len(family)
    values = gaps if against else [group.final("loss") for group in family]
    low, high = min(value.mean for value in values), max(value.mean for value in values)
    rows = [[str(bag), *[""] * len(ratios)] for bag in bags]
    shades = {}
    for group, value in zip(family, values, strict=True):
        row, column = bags.index(group.recipe[BAG]), 1 + list(ratios).index(group.recipe[SWITCH])
        rows[row][column] = value.text("+.4f" if against else ".4f")
        if against:
            shades[row, column] = 0.5 + value.mean / (2 * max(-low, high) or 1)
        else:
            shades[row, column] = (value.mean - low) / ((high - low) or 1)
    methods = ["with STEM"] if family[0].recipe["stem.layers"] else []
    rest = ", ".join(methods + labels.details(family[0].recipe))
    title = f"Bag size × ratio: {rest}" if rest else "Bag size × ratio"
    what = "Held-out loss less the baseline's, at equal steps." if against else "Held-out loss."
    header = ["Bag size", *(f"Ratio {value:g}" for value in ratios.values())]
    return Table(title, f"{what} Blue is lower.", header, rows, shades)


def every_run(study: Study) -> Table:
    """A table with a line for each run, finished or not: its folder, seed, state, final loss and hardware."""
    rows = [
        [
            run.folder.name,
            group.label,
            ", ".join(dict.fromkeys(str(run.recipe[key]) for key in SEEDS)),
            "finished" if run.finished else f"unfinished, at step {run.last_step:,}",
            f"{run.end['loss']:.4f}" if run.finished else "",
            run.hardware,
        ]
        for group in study.groups
        for run in (*group.runs, *group.unfinished)
    ]
    return Table("Every run", "", ["Folder", "Run", "Seed", "State", "Held-out loss", "Hardware"], rows)


def _text(value: Estimate | str | None, style: str, unit: str = "") -> str:
    return value.text(style, unit) if isinstance(value, Estimate) else value or ""
