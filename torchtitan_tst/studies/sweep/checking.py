"""Check each of a sweep's runs as its launch would, and work out what its config.json will hold."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from torchtitan_tst import plugin  # noqa: F401
from torchtitan_tst.data.loading.survey import Survey
from torchtitan_tst.data.loading.weights import check_weights
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import TrainerConfig, load_config
from torchtitan_tst.hosts.titan_toml.describe import describe_data, description
from torchtitan_tst.hosts.titan_toml.dry_run import dry_run
from torchtitan_tst.hosts.titan_toml.model import stem_checks
from torchtitan_tst.hosts.titan_toml.registry import extended_spec
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.plan import Sizes
from torchtitan_tst.studies.recipe import Recipe, as_key, is_branch, recipe_of, without
from torchtitan_tst.studies.sweep.file import Settings, to_toml

ANY_MEMORY = 2**60  # the GPUs that will train may not be this machine's
# Settings that bear on neither the model, its layout nor the files of the data. Checking those takes a tenth of a
# second or more, so runs that differ only in these share that work.
QUICK_TO_CHECK = (
    *("optimizer.lr", "optimizer.beta", "optimizer.eps", "optimizer.weight_decay", "lr_scheduler.", "loss."),
    *(
        "training.steps",
        "training.tokens",
        "training.max_norm",
        "training.global_batch_size",
        "superposition.",
    ),
    *("stem.lr_scale", "stem.weight_decay", "stem.init_scale", "data.weights", "data.superposition_weights"),
)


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


class _DryRunResult(NamedTuple):
    sizes: Sizes
    survey: Survey
    data: dict[str, Any]
    tokenizer: str  # its folder


class Checker:
    """Checks runs of so many ranks, through a scratch `file`. `begun` has the config.json of the folder's runs."""

    def __init__(self, ranks: int, file: Path, begun: dict[str, dict[str, Any]]) -> None:
        self._ranks, self._file, self._begun = ranks, file, begun
        self._folder, self._args = RunFolder(file.parent / "run"), [f"--job.config_file={file}"]
        self._results: dict[Any, _DryRunResult] = {}

    def check(self, name: str, settings: Settings) -> SweepRun:
        """Raises what the run would at its launch, and for what no run of a sweep may have."""
        try:
            config = self._describe(settings)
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

    def _describe(self, settings: Settings) -> dict[str, Any]:
        _refuse_stray_lists(settings)
        self._file.write_text(to_toml({**settings, "job.dump_folder": str(self._folder.path)}), "utf-8")
        config = load_config(self._args)
        run = Run.plan(config, extended_spec(config).builder.stock, self._ranks)
        check_weights(config.data)
        if run.start.stem:
            stem_checks.check_optimizer(run)
        key = (
            as_key(without(settings, QUICK_TO_CHECK)),
            bool(run.schedule.switch_step),
            bool(config.data.weights),
        )
        if key not in self._results:
            self._results[key] = self._dry_run(settings)
        sizes, run.survey, data, config.model.hf_assets_path = self._results[key]
        return description(run, sizes, data)

    def _dry_run(self, settings: Settings) -> _DryRunResult:
        if self._begun:
            self._folder.keep_data_pins(_pins_of(self._begun.values(), settings.get("data.train", [])))
        planned = dry_run(self._args, self._ranks, ANY_MEMORY)
        if planned.problems:
            raise UsageError(" ".join(planned.problems))
        run = planned.run
        return _DryRunResult(planned.sizes, run.survey, describe_data(run), run.config.model.hf_assets_path)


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
