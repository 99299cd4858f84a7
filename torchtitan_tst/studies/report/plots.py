"""A report's figures."""

import textwrap
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, ScalarFormatter

from torchtitan_tst.studies.recipe import (
    LENGTH,
    SEEDS,
    STEPS,
    SWITCH,
    differences,
    is_baseline,
)
from torchtitan_tst.studies.report.compare import Group, Study
from torchtitan_tst.studies.report.outcome import Outcome

COSTS = {"step": "Steps", "flops": "FLOPs", "tokens": "Tokens read", "seconds": "Wall time (seconds)"}
MARKERS = "osD^P"
Series = list[tuple[str, Any, str, list[Group]]]  # label, colour, marker, and one group for each length


def final_losses(study: Study) -> Figure:
    """The main plot: what each setting has reached once it has finished, against what it spent."""
    series = _series(study)
    figure, panels = _figure(series, ("flops", "seconds"), "Final held-out loss", [])
    for cost, axes in panels.items():
        for _, colour, marker, groups in series:
            done = [group for group in groups if group.runs]
            line = [(g.final(cost).mean, g.final("loss").mean) for g in done if g.decayed]
            axes.plot(*np.reshape(line, (-1, 2)).T, color=colour, linewidth=1.2)
            for group in done:
                x, y = group.final(cost), group.final("loss")
                face = colour if group.decayed else "white"
                axes.errorbar(x.mean, y.mean, y.spread, x.spread, marker, color=colour, mfc=face, capsize=3)
        spent = [run.end[cost] for group in study.groups for run in group.runs]
        if spent and max(spent) > 4 * min(spent):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
            axes.set_xticks([], minor=True)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def curves(study: Study, zoom: bool) -> Figure:
    """Held-out loss during training. With `zoom`, only the band in which the runs end."""
    series = _series(study)
    keys = [Line2D([], [], color="grey", linestyle=":", marker="v", label="Switch to next-token training")]
    if any(group.unfinished for group in study.groups):
        keys.append(Line2D([], [], color="grey", linestyle="--", label="Unfinished"))
    figure, panels = _figure(series, tuple(COSTS), "Held-out loss", keys)
    ends = [run.end["loss"] for group in study.groups for run in group.runs]
    for cost, axes in panels.items():
        for _, colour, marker, groups in series:
            for group in groups:
                _draw(axes, group.runs, cost, color=colour, marker=marker)
                for run in group.unfinished:
                    _draw(axes, [run], cost, color=colour, linestyle="--")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(ScalarFormatter(useOffset=False))
        if zoom and ends:
            axes.set_ylim(0.99 * min(ends), 1.1 * max(ends))
    return figure


def _draw(axes: Axes, runs: list[Outcome], cost: str, **style: Any) -> None:
    """The mean over seeds, in a band from the lowest to the highest, at the steps that all have."""
    by_step = [{point["step"]: point for point in run.curve} for run in runs]
    steps = [step for step in (by_step[0] if runs else ()) if all(step in points for points in by_step)]
    if not steps:
        return
    x, y = (np.array([[points[step][key] for step in steps] for points in by_step]) for key in (cost, "loss"))
    axes.plot(x.mean(0), y.mean(0), linewidth=1.3, markevery=[-1], markersize=5, **style)
    axes.fill_between(x.mean(0), y.min(0), y.max(0), color=style["color"], alpha=0.2, linewidth=0)
    if (switch := runs[0].recipe[SWITCH]) in steps:
        at = x.mean(0)[steps.index(switch)]
        axes.axvline(at, color=style["color"], linestyle=":", linewidth=1, marker="v", markevery=[1])


def _series(study: Study) -> Series:
    """Lengths of one setting share a colour. Baselines are black and grey."""
    label = partial(study.labels, steps=False)
    families: list[list[Group]] = []
    for group in sorted(study.groups, key=lambda group: group.recipe[STEPS]):
        for family in families:
            first = family[0].recipe
            same_label = label(first) == label(group.recipe)
            if same_label and not differences(first, group.recipe, (*SEEDS, *LENGTH, SWITCH)):
                family.append(group)
                break
        else:
            families.append([group])
    families.sort(key=lambda family: study.groups.index(family[0]))
    greys = cycle(["0", "0.45", "0.7"])
    colours = cycle(colormaps["tab10"](number) for number in range(10) if number != 7)  # 7 is grey
    return [
        (label(f[0].recipe), next(greys if is_baseline(f[0].recipe) else colours), marker, f)
        for f, marker in zip(families, cycle(MARKERS), strict=False)
    ]


def _figure(
    series: Series, costs: tuple[str, ...], loss: str, keys: list[Line2D]
) -> tuple[Figure, dict[str, Axes]]:
    handles = [
        Line2D([], [], color=colour, marker=marker, label=textwrap.shorten(name, 150))
        for name, colour, marker, _ in series
    ] + keys
    columns = max(1, min(4, 130 // (8 + max(len(str(handle.get_label())) for handle in handles))))
    rows = len(costs) // 2
    figure = Figure(figsize=(11, 3.7 * rows + 0.22 * (len(handles) // columns + 2)), layout="constrained")
    panels = dict(zip(costs, figure.subplots(rows, 2, sharey=True, squeeze=False).flat, strict=True))
    for number, (cost, axes) in enumerate(panels.items()):
        axes.set(xlabel=COSTS[cost], ylabel="" if number % 2 else loss)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(
        handles=handles, loc="outside lower center", ncols=columns, frameon=False
    ).texts:
        text.set_parse_math(False)
    return figure, panels
