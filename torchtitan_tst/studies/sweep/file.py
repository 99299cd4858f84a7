"""Read a sweep file, and expand its variants and grids into each run's settings."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel, Field, JsonValue, ValidationError

from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.hosts.titan_toml.config import read_toml
from torchtitan_tst.runs.description import flatten
from torchtitan_tst.runs.identity import replaced_by
from torchtitan_tst.studies.recipe import SEEDS

type Settings = dict[str, Any]  # by dotted key

VERSION = 1
MAX_RUNS = 2000
RESERVED = ("job.dump_folder", "job.config_file")


@dataclass(frozen=True)
class Point:
    """One combination of settings, to be run once for each seed."""

    variant: str
    chosen: Settings  # from the grids
    changes: Settings  # to the base config, with those from the grids


@dataclass(frozen=True)
class SweepFile:
    """A parsed sweep file: the shared settings, each point of its grids, and the seeds and baselines to add."""

    base: Settings
    points: list[Point]
    seeds: list[int]
    baseline: bool
    baseline_steps: list[int]


class _Keys(BaseModel, strict=True, extra="forbid"):
    """A sweep file as it is written. A description completes the message "KEY must be ..."."""

    version: int = Field(VERSION, description="a whole number")
    config: str = Field(description='the path of the run to vary, on a first line: config = "run.toml"')
    seeds: list[Any] = Field([], description="a list such as [0, 1, 2]")
    baseline: bool = Field(True, description="true or false")
    baseline_steps: list[Any] = Field([], description="a list such as [2000, 4000]")
    settings: dict[str, JsonValue] = Field({}, description="a section, written [settings]")
    grid: dict[str, JsonValue] = Field({}, description="a section, written [grid]")
    variants: dict[str, dict[str, JsonValue]] = Field({}, description="a section of its own, [variants.NAME]")


def read_sweep(path: Path) -> SweepFile:
    """Read and check a sweep file and the config that it names, and expand each variant's grid into points."""
    file = _read_keys(path)
    seeds = whole_numbers("seeds", file.seeds, 0)
    lengths = whole_numbers("baseline_steps", file.baseline_steps, 1)
    if lengths and not file.baseline:
        raise UsageError(f"{path} has baseline_steps, and baseline = false. Remove one of them.")

    shared_grid = _grid("grid", file.grid)
    points: list[Point] = []
    for name, variant in (file.variants or {"run": {}}).items():
        own_grid = _grid(f"variants.{name}.grid", variant.pop("grid", {}))
        fixed = _settings(variant)
        grid = {key: values for key, values in shared_grid.items() if key not in fixed} | own_grid
        check_size((len(points) + math.prod(map(len, grid.values()))) * max(len(seeds), 1))
        for values in product(*grid.values()):
            chosen = dict(zip(grid, values, strict=True))
            points.append(Point(name, chosen, changed(fixed, chosen)))
    base = changed(flatten(read_toml(str(path.parent / file.config))), _settings(file.settings))
    return SweepFile(base, points, seeds, file.baseline, lengths)


def _read_keys(path: Path) -> _Keys:
    values = read_toml(str(path))
    if type(version := values.get("version")) is int:  # first, since a later format may have other keys
        refuse_newer_format(path, version, VERSION)
    try:
        return _Keys.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[-1]  # unknown keys come last, and a misspelled one explains a missing one
        place = list(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            why = (
                f"a sweep file has no key {place[0]!r}. Its keys are {', '.join(_Keys.model_fields)}. A run's "
                "settings go in the file that `config` names, or under [settings]"
            )
        elif problem["type"] == "invalid-json-value":
            why = f"{problem['input']} is not a setting's value. Use a number, true, false, text in quotes or a list"
        else:
            why = f"{'.'.join(place)} must be {_Keys.model_fields[place[0]].description}"
        raise UsageError(f"{path}: {why}.") from error


def changed(settings: Settings, changes: Settings) -> Settings:
    """A new length, of the run or of its superposition phase, replaces the old in whichever form that was given."""
    dropped = replaced_by(changes)
    return {key: value for key, value in settings.items() if key not in dropped} | changes


def check_size(runs: int) -> None:
    """Raise `UsageError` if a sweep of this many runs is over `MAX_RUNS`."""
    if runs > MAX_RUNS:
        raise UsageError(f"This sweep has over {MAX_RUNS:,} runs. Shorten its grids, or split the file.")


def whole_numbers(name: str, values: list[Any], least: int) -> list[int]:
    """The values without repeats. Raise `UsageError` unless each is an integer from `least` to 2**31 - 1."""
    if wrong := [value for value in values if type(value) is not int or not least <= value < 2**31]:
        raise UsageError(f"{name} must hold whole numbers from {least} to 2**31 - 1, not {wrong[0]!r}.")
    return list(dict.fromkeys(values))


def to_toml(settings: Mapping[str, Any]) -> str:
    """Flat settings as TOML, with one sorted `section.key = value` line each."""
    return "".join(_line(key, json.dumps(value)) for key, value in sorted(settings.items()))


@lru_cache(maxsize=4096)  # a sweep's runs have most of their lines in common, and tomlkit is slow
def _line(key: str, as_json: str) -> str:
    array = tomlkit.array()  # only inside an array does a table stay on one line
    array.append(json.loads(as_json))
    return f"{tomlkit.key(key.split('.')).as_string()} = {array.as_string()[1:-1]}\n"


def _settings(table: dict[str, Any]) -> Settings:
    settings = flatten(table)
    for key in settings:
        if "." not in key:
            raise UsageError(
                f"{key} is not a run's setting, which is written section.key. A sweep's own keys, such as "
                "config and seeds, go above its first section."
            )
        if key in RESERVED:
            raise UsageError(f"The sweep sets {key} itself. Remove it.")
    return settings


def _grid(name: str, table: Any) -> dict[str, list[Any]]:
    if not isinstance(table, dict):
        raise UsageError(f"{name} must hold settings, each written like grid.optimizer.lr = [1e-3, 2e-3].")
    grid = _settings(table)
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UsageError(f"{name}.{key} must be a list of one or more values to try, in brackets.")
        if key in SEEDS:
            raise UsageError(f"Replace {name}.{key} with seeds = {values}, above the first section.")
    return grid
