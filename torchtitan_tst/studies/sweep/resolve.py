"""Turn a sweep's points into checked runs: add the baselines and the seeds, and give each run a folder."""

import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from torchtitan_tst import plugin  # noqa: F401
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import flag_settings
from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.folder import DESCRIPTION
from torchtitan_tst.studies.recipe import (
    METHODS,
    SEEDS,
    STEPS,
    RecipeIndex,
    as_key,
    as_text,
    is_baseline,
    recipe_of,
    short_name,
    without,
)
from torchtitan_tst.studies.sweep.checking import Checker, SweepRun
from torchtitan_tst.studies.sweep.file import RESERVED, Settings, SweepFile, changed, check_size, to_toml
from torchtitan_tst.studies.sweep.queue import RUN_FILE


def resolve(sweep: SweepFile, flags: list[str], ranks: int, out: Path) -> list[SweepRun]:
    """Each distinct run once. Raises what any of them would at its launch."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "run.toml")
        begun = _begun(out)
        base = without(changed(sweep.base, _overrides(sweep, flags, file)), RESERVED)
        checker = Checker(ranks, file, begun)
        distinct: dict[frozenset[Any], SweepRun] = {}
        for name, settings in _wanted(sweep, base):
            _add(distinct, checker.check(name, settings))
        baselines = [item for run in distinct.values() for item in _baselines(sweep, run)]
        unique = {repr(sorted(settings.items())): (name, settings) for name, settings in reversed(baselines)}
        check_size(len(unique) * max(len(sweep.seeds), 1))
        for name, settings in reversed(unique.values()):
            _add(distinct, checker.check(name, settings))
    seeds: list[int | None] = [*sweep.seeds] or [None]
    check_size(len(distinct) * len(seeds))
    return _placed([_seeded(run, seed) for seed in seeds for run in distinct.values()], begun, out)


def _overrides(sweep: SweepFile, flags: list[str], file: Path) -> Settings:
    """The flags' values, as TorchTitan reads them."""
    if not flags:
        return {}
    file.write_text(to_toml(sweep.base), "utf-8")
    values = flag_settings(file, flags)
    for key, value in values.items():
        if key in RESERVED or key in SEEDS:
            raise UsageError(f"The sweep sets {key} itself. Use --out for the folder and --seeds for seeds.")
        if value is None:
            raise UsageError(f"--{key} must name a setting in full, and give it a value other than None.")
        if any(key in point.changes for point in sweep.points):
            raise UsageError(f"--{key} would replace a setting that the sweep varies. Edit the sweep file.")
    return values


def _wanted(sweep: SweepFile, base: Settings) -> Iterator[tuple[str, Settings]]:
    for point in sweep.points:
        chosen = (f"{short_name(key, point.chosen)}={as_text(value)}" for key, value in point.chosen.items())
        yield "-".join([point.variant, *chosen]), changed(base, point.changes)


def _baselines(sweep: SweepFile, run: SweepRun) -> Iterator[tuple[str, Settings]]:
    """The same run with both methods off, at its own length and at the sweep's other lengths."""
    steps, horizon = run.recipe[STEPS], run.recipe["lr_scheduler.total_steps"]
    own = [] if is_baseline(run.recipe) or not sweep.baseline else [steps]
    for length in (*own, *sweep.baseline_steps):
        scaled = {"lr_scheduler.total_steps": round(horizon * length / steps)} if horizon else {}
        yield f"baseline-steps={length}", changed(without(run.settings, METHODS), {STEPS: length, **scaled})


def _add(runs: dict[frozenset[Any], SweepRun], new: SweepRun) -> None:
    runs.setdefault(as_key(new.recipe), new)


def _seeded(run: SweepRun, seed: int | None) -> SweepRun:
    """With no seed from the sweep, the config's stand. Weights get one even so, or no branch would repeat."""
    weights, data = (seed, seed) if seed is not None else (run.recipe[key] or 0 for key in SEEDS)
    config = run.config | {
        "debug": run.config["debug"] | {"seed": weights},
        "data": run.config["data"] | {"seed": data},
    }
    name = re.sub(r"[^A-Za-z0-9_.=,+-]+", "_", run.name).lstrip(".-")[:100]
    return SweepRun(f"{name}-seed={weights}", run.settings | {SEEDS[0]: weights, SEEDS[1]: data}, config)


def _begun(out: Path) -> dict[str, dict[str, Any]]:
    """The config.json of each run that a sweep has started in this folder, by the run's name."""
    described = (file.parent / DESCRIPTION for file in sorted(out.glob(f"*/{RUN_FILE}")))
    return {file.parent.name: Description.read(file).values for file in described if file.exists()}


def _placed(runs: list[SweepRun], configs: dict[str, dict[str, Any]], out: Path) -> list[SweepRun]:
    """A run is known by its recipe, not its name. So sweeps can share a folder, and their baselines."""
    folders = {file.parent for file in out.glob(f"*/{RUN_FILE}")}
    begun = {name: recipe_of(config) for name, config in configs.items()}
    placed, find = [], RecipeIndex(begun, [run.recipe for run in runs]).find
    for run in runs:
        name = find(run.recipe)
        if name is None:
            name = f"{run.name}-{sha256(json.dumps(run.recipe, sort_keys=True).encode()).hexdigest()[:8]}"
            if name in begun or (out / name not in folders and any((out / name).glob("[!.]*"))):
                raise UsageError(f"{out / name} holds something other than this sweep's run. Move it away.")
        placed.append(replace(run, name=name))
    return placed
