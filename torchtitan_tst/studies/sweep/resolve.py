"""Turn a sweep's points into checked runs: add the baselines and the seeds, and give each run a folder."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, get_type_hints

from torchtitan_tst import plugin  # noqa: F401
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import TrainerConfig, flag_settings
from torchtitan_tst.hosts.titan_toml.describe import description
from torchtitan_tst.hosts.titan_toml.dry_run import dry_run
from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.folder import DESCRIPTION, RunFolder
from torchtitan_tst.studies.recipe import (
    METHODS,
    SEEDS,
    STEPS,
    Recipe,
    as_text,
    differences,
    is_baseline,
    is_branch,
    recipe_of,
    short_name,
    without,
)
from torchtitan_tst.studies.sweep.file import RESERVED, Settings, SweepFile, changed, check_size, to_toml
from torchtitan_tst.studies.sweep.queue import RUN_FILE

ANY_MEMORY = 2**60  # the GPUs that will train may not be this machine's


@dataclass(frozen=True)
class SweepRun:
    """One checked run of a sweep, with its name and its full settings."""

    name: str
    settings: Settings  # the whole of its TOML file
    config: dict[str, Any]  # what its config.json will hold

    @cached_property
    def recipe(self) -> Recipe:
        """The settings that decide the run's result, in the form in which runs are compared."""
        return recipe_of(self.config)


def resolve(sweep: SweepFile, flags: list[str], ranks: int, out: Path) -> list[SweepRun]:
    """Each distinct run once. Raises what any of them would at its launch."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "run.toml")
        begun = _begun(out)
        base = without(changed(sweep.base, _overrides(sweep, flags, file)), RESERVED)
        distinct: list[SweepRun] = []
        for name, settings in _wanted(sweep, base):
            _add(distinct, _check(name, settings, ranks, file, begun))
        baselines = [item for run in distinct for item in _baselines(sweep, run)]
        unique = {repr(sorted(settings.items())): (name, settings) for name, settings in reversed(baselines)}
        check_size(len(unique) * max(len(sweep.seeds), 1))
        for name, settings in reversed(unique.values()):
            _add(distinct, _check(name, settings, ranks, file, begun))
    seeds: list[int | None] = [*sweep.seeds] or [None]
    check_size(len(distinct) * len(seeds))
    return _placed([_seeded(run, seed) for seed in seeds for run in distinct], begun, out)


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
        yield f"baseline-steps={length}", without(run.settings, METHODS) | {STEPS: length, **scaled}


def _check(
    name: str, settings: Settings, ranks: int, file: Path, begun: dict[str, dict[str, Any]]
) -> SweepRun:
    if begun:
        RunFolder(file.parent / "run").keep_data_pins(
            _pins_of(begun.values(), settings.get("data.train", []))
        )
    try:
        _refuse_stray_lists(settings)
        file.write_text(to_toml({**settings, "job.dump_folder": str(file.parent / "run")}), "utf-8")
        planned = dry_run([f"--job.config_file={file}"], ranks, ANY_MEMORY)
        if planned.problems:
            raise UsageError(" ".join(planned.problems))
        config = description(planned.run, planned.sizes)
        if not config["validation"]["enable"]:
            raise UsageError(
                "Runs are compared by their held-out loss. Set data.validation, and do not set "
                "validation.enable = false."
            )
        if is_branch(config):
            raise UsageError(
                "A sweep's runs start at step 0. To start them from a checkpoint's weights, set "
                "checkpoint.initial_load_model_only = true."
            )
    except UsageError as error:
        raise UsageError(f"Nothing was started, because of {name!r}: {error}") from error
    return SweepRun(name, settings, config)


def _refuse_stray_lists(settings: Settings) -> None:
    """Values to try, written outside a grid. TorchTitan would only warn of them."""
    for key, value in settings.items():
        if isinstance(value, list) and key in _single_valued_keys():
            raise UsageError(f"{key} takes one value. To try several, write grid.{key} or use [grid].")


@cache
def _single_valued_keys() -> set[str]:
    return {
        f"{section}.{name}"
        for section, kind in get_type_hints(TrainerConfig).items()
        for name, hint in get_type_hints(kind).items()
        if "list" not in str(hint).lower()
    }


def _add(runs: list[SweepRun], new: SweepRun) -> None:
    if all(new.recipe != run.recipe for run in runs):
        runs.append(new)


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


def _pins_of(configs: Iterable[dict[str, Any]], train: object) -> Pins:
    """A folder's runs are compared, so all read the data as its first ones did, however it has grown since."""
    merged = Pins()
    for config in configs:
        pins = Pins(**config["fingerprints"].get("pins", {"version_1": True}))
        merged.revisions |= pins.revisions
        merged.shard_counts |= pins.shard_counts
        is_same = config["data"]["train"] == train or _real(Description(config).data("train")) == _real(train)
        if pins.version_1 and is_same:
            merged.version_1 = True  # other data gets today's rules
    return merged


def _real(entries: object) -> list[str]:
    """The entries of `data.train`, however they are spelled. A wrong type is refused later, by name."""
    return [os.path.realpath(str(entry)) for entry in entries] if isinstance(entries, list) else []


def _placed(runs: list[SweepRun], configs: dict[str, dict[str, Any]], out: Path) -> list[SweepRun]:
    """A run is known by its recipe, not its name. So sweeps can share a folder, and their baselines."""
    folders = [file.parent for file in sorted(out.glob(f"*/{RUN_FILE}"))]
    begun = {name: recipe_of(config) for name, config in configs.items()}
    placed = []
    for run in runs:
        name = next((name for name, recipe in begun.items() if not differences(run.recipe, recipe)), None)
        if name is None:
            name = f"{run.name}-{sha256(json.dumps(run.recipe, sort_keys=True).encode()).hexdigest()[:8]}"
            if name in begun or (out / name not in folders and any((out / name).glob("[!.]*"))):
                raise UsageError(f"{out / name} holds something other than this sweep's run. Move it away.")
        placed.append(replace(run, name=name))
    return placed
