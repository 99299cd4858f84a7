"""Find the steps that runs have in common, so that one run trains them and the others branch from it."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.learning_rate import last_flat_step
from torchtitan_tst.studies.recipe import STEPS, SWITCH, without
from torchtitan_tst.studies.sweep.checking import SweepRun
from torchtitan_tst.studies.sweep.file import Settings, changed, to_toml
from torchtitan_tst.studies.sweep.queue import Job

REDRAW = "superposition.redraw"
MAY_DIFFER = (STEPS, SWITCH, REDRAW, "lr_scheduler.")


def common_steps(one: SweepRun, other: SweepRun) -> int:
    """The last step after which two runs would save the same state, if they differ only in `MAY_DIFFER`."""
    ours, theirs = one.config["lr_phases"], other.config["lr_phases"]
    if not (ours and theirs):
        return 0
    limits = [one.recipe[STEPS] - 1, other.recipe[STEPS] - 1]
    if any(one.recipe[key] != other.recipe[key] for key in (SWITCH, REDRAW)):
        limits += [one.recipe[SWITCH], other.recipe[SWITCH]]
    if ours["warmup"] != theirs["warmup"]:
        return 0
    shape = ("lr_scheduler.decay_type", "lr_scheduler.min_lr_factor")
    if ours != theirs or any(one.recipe[key] != other.recipe[key] for key in shape):
        limits += [_last_flat(one), _last_flat(other)]
    return min(limits)


def plan_jobs(runs: list[SweepRun], out: Path) -> list[Job]:
    """Parents come before their branches. Shorter runs are the parents, so results arrive early."""
    families = defaultdict(list)
    for run in runs:
        families[repr(sorted(without(run.recipe, MAY_DIFFER).items()))].append(run)
    return [job for family in families.values() for job in _plan_family(family, out)]


def _plan_family(runs: list[SweepRun], out: Path) -> list[Job]:
    jobs = {run.name: _job(run, out) for run in runs}
    finished = {name for name, job in jobs.items() if job.is_finished()}
    runs = sorted(
        runs, key=lambda run: (run.name not in finished, run.recipe[SWITCH] or 0, run.recipe[STEPS])
    )
    offers: list[tuple[SweepRun, int]] = []
    needed_late: set[str] = set()  # the runs whose checkpoint before the decay must outlast the purge
    for run in runs:
        job = jobs[run.name]
        if not _can_branch(run):
            continue
        if run.name in finished:
            offers += [(run, step) for step in job.run_folder.saved_steps()]
            continue
        usable = [(parent, step) for parent, step in offers if 0 < step <= common_steps(run, parent)]
        if usable:
            parent, step = max(usable, key=lambda offer: offer[1])
            origin = jobs[parent.name].run_folder.checkpoint(step)
            jobs[run.name] = job = replace(job, parent=parent.name, origin=str(origin), start=step)
            if step != parent.recipe[SWITCH]:
                needed_late.add(parent.name)
        offers += [(run, step) for step in (run.recipe[SWITCH] or 0, _fork(run)[0]) if step > job.start]
    return [_with_files(jobs[run.name], run, run.name in needed_late) for run in runs]


def _job(run: SweepRun, out: Path) -> Job:
    return Job(
        folder=str(out / run.name),
        steps=run.recipe[STEPS],
        checkpoint_folder=Description(run.config).checkpoint_folder,
        evaluates=bool(run.config["evaluation"]["tasks"]),
        pins=run.config["fingerprints"]["pins"],
    )


def _can_branch(run: SweepRun) -> bool:
    checkpoint = run.config["checkpoint"]
    unusual = ("initial_load_path", "initial_load_in_hf", "exclude_from_loading", "load_only")
    return checkpoint["enable"] and not any(checkpoint[key] for key in unusual)


def _last_flat(run: SweepRun) -> int:
    """A checkpoint holds the learning rate of the step after it, and this is the last to hold the peak."""
    phases = run.config["lr_phases"]
    return min(last_flat_step(phases), run.recipe[STEPS] - 1) if phases else 0


def _fork(run: SweepRun) -> tuple[int, int]:
    """A step at or just before the decay, and an interval near the config's that saves there."""
    flat, interval = _last_flat(run), run.config["checkpoint"]["interval"]
    if not flat or flat <= run.config["lr_phases"]["warmup"]:
        return 0, interval
    saves = math.ceil(flat / interval)
    return flat // saves * saves, flat // saves


def _with_files(job: Job, run: SweepRun, needed_late: bool) -> Job:
    fork, interval = _fork(run)
    # In steps, since a length in tokens would be worked out again for a branch, and could come out shorter.
    settings = changed(
        run.settings, {STEPS: job.steps, "job.dump_folder": job.folder, "checkpoint.interval": interval}
    )
    if needed_late and (kept := run.config["checkpoint"]["keep_latest_k"]):
        later = (job.steps - fork) // interval + 2  # with those of the switch and the last step
        settings["checkpoint.keep_latest_k"] = max(kept, later + 2)
    branch: Settings = {
        "checkpoint.initial_load_path": job.origin,
        "checkpoint.initial_load_model_only": False,
    }
    if run.recipe[SWITCH]:  # only a length in steps moves the switch
        branch[SWITCH] = run.recipe[SWITCH]
    return replace(
        job, alone=to_toml(settings), branched=to_toml(changed(settings, branch)) if job.start else ""
    )
