"""Group runs over their seeds, match each group with its baselines, and compare them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from torchtitan_tst.errors import UsageError
from torchtitan_tst.studies.recipe import (
    BAG,
    LENGTH,
    METHODS,
    SEEDS,
    STEPS,
    SWITCH,
    Recipe,
    differences,
    is_baseline,
)
from torchtitan_tst.studies.report.estimates import BaselineCurve, Bounded, Estimate
from torchtitan_tst.studies.report.labels import Labels
from torchtitan_tst.studies.report.outcome import Outcome

Measure = Callable[[Outcome, BaselineCurve], Bounded]


@dataclass(eq=False)
class Group:
    """Runs that differ only in their seed."""

    recipe: Recipe
    runs: list[Outcome] = field(default_factory=list)  # finished, one for each seed
    unfinished: list[Outcome] = field(default_factory=list)
    label: str = ""
    baselines: list["Group"] = field(default_factory=list)  # of every length, each with finished runs

    @property
    def decayed(self) -> bool:
        """Whether the learning rate had decayed by the end of every finished run."""
        return all(run.decayed for run in self.runs)

    @property
    def twin(self) -> "Group | None":
        """The baseline of as many steps."""
        return next((other for other in self.baselines if other.recipe[STEPS] == self.recipe[STEPS]), None)

    def final(self, key: str) -> Estimate:
        """The finished runs' last value of a curve's key, such as "loss" or "flops", over their seeds."""
        return Estimate.of([run.end[key] for run in self.runs])


@dataclass(frozen=True)
class Study:
    """All that a report shows: the groups of runs, how they are labelled, and notes for the reader."""

    groups: list[Group]
    labels: Labels
    notes: list[str]


def study(runs: list[Outcome], baseline: Path | None = None) -> Study:
    """`baseline` names a run whose settings every other is compared with, in place of its own match."""
    groups: list[Group] = []
    notes = []
    for run in runs:
        group = next((group for group in groups if not differences(group.recipe, run.recipe, SEEDS)), None)
        if group is None:
            groups.append(group := Group(run.recipe))
        if not run.finished:
            group.unfinished.append(run)
        elif same := [other for other in group.runs if other.seed == run.seed]:
            notes.append(f"{run.folder.name} repeats {same[0].folder.name}, seed and all, and is left out.")
        else:
            group.runs.append(run)
    labels = Labels(group.recipe for group in groups)
    groups.sort(key=lambda group: _order(group.recipe))
    named = [run.recipe for run in runs if baseline and run.folder == baseline.resolve()]
    if baseline and not named:
        raise UsageError(f"--baseline {baseline} must be one of the runs in the report.")
    for group in groups:
        group.label = labels(group.recipe)
        if (epochs := max((run.epochs for run in group.runs), default=0)) > 1:
            notes.append(f"{group.label} repeats data: it read {epochs:.2f} epochs.")
    for group in groups:
        if named and differences(group.recipe, named[0], SEEDS + LENGTH):
            group.baselines = [
                g for g in groups if g.runs and not differences(g.recipe, named[0], SEEDS + LENGTH)
            ]
        elif not named and not is_baseline(group.recipe):
            group.baselines = _matching(group, groups)
            notes += _doubts(group, groups)
    if usual := ", ".join(f"{key} = {text}" for key, text in labels.usual.items()):
        notes.append(f"Where a name does not say otherwise: {usual}.")
    return Study(groups, labels, list(dict.fromkeys(notes)))


def _order(recipe: Recipe) -> tuple[float, ...]:
    bags = recipe[BAG] or 0
    return bool(recipe["stem.layers"]), bags, recipe[STEPS], recipe[SWITCH] or 0, recipe["optimizer.lr"]


def _matching(group: Group, groups: list[Group], also_free: tuple[str, ...] = ()) -> list[Group]:
    free = SEEDS + METHODS + LENGTH + also_free
    plain = [other for other in groups if other.runs and is_baseline(other.recipe)]
    # A decayed baseline goes first, so that one that was cut short of its decay is never the twin.
    matches = [other for other in plain if not differences(group.recipe, other.recipe, free)]
    return sorted(matches, key=lambda other: other.decayed != group.decayed)


def _doubts(group: Group, groups: list[Group]) -> list[str]:
    if not group.baselines:
        free = SEEDS + METHODS + LENGTH
        gaps = [differences(group.recipe, g.recipe, free) for g in groups if g.runs and is_baseline(g.recipe)]
        gaps.sort(key=len)
        advice = f" The nearest differs in {', '.join(gaps[0])}: see --baseline." if gaps else ""
        return [f"{group.label} has no finished baseline with the same other settings.{advice}"]
    if (twin := group.twin) is None:
        return []
    rivals = [g for g in _matching(group, groups, ("optimizer.",)) if g.recipe[STEPS] == group.recipe[STEPS]]
    best = min(rivals, key=lambda rival: rival.final("loss").mean)
    warning = f"[{twin.label}] is worse than [{best.label}], which flatters the runs compared with it."
    return [] if best is twin or not best.decayed else [warning]


def difference(group: Group, other: Group, value: Callable[[Outcome, Outcome], float]) -> Estimate:
    """`value(run, baseline)` for each seed that both have, or else against all of the baseline's seeds."""
    by_seed = {run.seed: run for run in other.runs}
    pairs = [value(run, by_seed[run.seed]) for run in group.runs if run.seed in by_seed]
    if len(pairs) >= min(2, len(group.runs), len(other.runs)):
        return Estimate.of(pairs)
    return Estimate.of([fmean(value(run, base) for base in other.runs) for run in group.runs], paired=False)


def equal_steps(group: Group) -> Estimate | None:
    """The final loss less that of the baseline of as many steps. None if either is missing or only one has decayed."""
    if not (group.runs and (twin := group.twin)) or twin.decayed != group.decayed:
        return None
    return difference(group, twin, lambda run, base: run.end["loss"] - base.end["loss"])


def equal_cost(group: Group, cost: str) -> Estimate | str:
    """The loss less that of a baseline that spends as much, or why there is no such figure."""

    def gap(run: Outcome, curve: BaselineCurve) -> Bounded:
        loss, side = curve.loss_at(run.end[cost])
        return Bounded(run.end["loss"] - loss, -side)

    return _against_baselines(group, cost, gap)


def speed_up(group: Group, cost: str) -> Estimate | str:
    """What a baseline spends to reach the same loss, over what the run spent."""

    def factor(run: Outcome, curve: BaselineCurve) -> Bounded:
        spent, side = curve.cost_of(run.end["loss"])
        return Bounded(spent / run.end[cost], side)

    return _against_baselines(group, cost, factor)


def _against_baselines(group: Group, cost: str, measure: Measure) -> Estimate | str:
    rungs = [other for other in group.baselines if other.decayed]
    if not group.runs or not group.baselines:
        return ""
    if not group.decayed or not rungs:
        return "LR not decayed" if not group.decayed else "baseline's LR not decayed"
    if cost == "seconds" and len({run.hardware for each in (group, *rungs) for run in each.runs}) > 1:
        return "other hardware"
    paired, whole = [], True
    for run in group.runs:
        if own := [base.end for rung in rungs for base in rung.runs if base.seed == run.seed]:
            paired.append(sample := measure(run, BaselineCurve([(end[cost], end["loss"]) for end in own])))
            whole &= not sample.side or len(own) == len(rungs)  # or other seeds' baselines reach further
    if whole and len(paired) >= min(2, len(group.runs), max(len(rung.runs) for rung in rungs)):
        return Estimate(paired)
    curve = BaselineCurve([(rung.final(cost).mean, rung.final("loss").mean) for rung in rungs])
    return Estimate([measure(run, curve) for run in group.runs], paired=False)


def roi(group: Group) -> Estimate | None:
    """STEM's measure: mean accuracy over training FLOPs, relative to the baseline's, on shared tasks."""
    if not (group.runs and (twin := group.twin)):
        return None
    ours, theirs = (Group(g.recipe, [run for run in g.runs if run.scores]) for g in (group, twin))
    if not (ours.runs and theirs.runs):
        return None
    tasks = set.intersection(*(set(run.scores) for run in (*ours.runs, *theirs.runs)))

    def value(run: Outcome) -> float:
        return sum(run.scores[task] for task in tasks) / run.end["flops"]

    if not all(map(value, theirs.runs)):
        return None
    return difference(ours, theirs, lambda run, base: value(run) / value(base))
