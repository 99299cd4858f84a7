"""Read what a run's dump folder says of its result."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.folder import DESCRIPTION, find_runs
from torchtitan_tst.runs.metrics_file import last_metrics, read_metrics
from torchtitan_tst.studies.recipe import SEEDS, STEPS, Recipe, recipe_of
from torchtitan_tst.studies.report.scores import read_scores

USED = ("step", "tokens", "positions", "seconds", "lr", "val_loss")
MAX_POINTS = 4096  # of a curve, which is more than a plot can show
DECAYED = 0.1  # of the peak learning rate, where cosine schedules commonly end


@dataclass(frozen=True)
class Outcome:
    """One run's settings and results, finished or not: its held-out loss curve, sizes, hardware and scores."""

    folder: Path
    description: Description
    recipe: Recipe
    curve: list[dict[str, float]]  # the validated steps: step, flops, tokens, seconds and loss
    last_step: int
    decayed: bool
    sizes: dict[str, int]
    hardware: str
    epochs: float  # over all sources together. 0 where their size is unknown
    scores: dict[str, float]
    held_out: dict[str, float]  # the last step's `val_` metrics, without that prefix

    @property
    def seed(self) -> Any:
        """Runs with the same one can be paired. An unseeded run pairs with none."""
        seeds = tuple(self.recipe[key] for key in SEEDS)
        return self.folder if seeds[0] is None else seeds

    @property
    def finished(self) -> bool:
        """Whether the run has a held-out loss for its final step."""
        return bool(self.curve) and self.curve[-1]["step"] == self.recipe[STEPS]

    @property
    def end(self) -> dict[str, float]:
        """The curve's last point, which is the final result if the run has finished."""
        return self.curve[-1]


def read_outcomes(paths: list[Path]) -> list[Outcome]:
    """Each path is a dump folder, or a folder of them. Refuses runs whose losses do not compare."""
    runs = [read_outcome(folder) for folder in dict.fromkeys(folder.resolve() for folder in find_runs(paths))]
    for run in runs:
        if run.recipe["data.validation"] is None:
            raise UsageError(f"{run.folder} has no held-out loss: it was trained without data.validation.")
        for key, what in ("tokenizer", "tokenizers"), ("data.validation", "validation data"):
            if run.recipe[key] != runs[0].recipe[key]:
                advice = "" if key == "tokenizer" else " The rows' number and length count too."
                raise UsageError(
                    f"{runs[0].folder} and {run.folder} have different {what}, so their losses do not "
                    f"compare.{advice} Report on them apart."
                )
    return runs


def read_outcome(folder: Path) -> Outcome:
    """Read one run's config, metrics and scores. Raise `UsageError` if a file is not as the run wrote it."""
    description = Description.read(folder / DESCRIPTION)
    config = description.values
    try:
        recipe, lines = recipe_of(config), _history(folder, description, ())
        validated = [line for line in lines if math.isfinite(line.get("val_loss", math.nan))]
        if validated:
            recipe["data.validation"] = validated[-1]["rows"]
        curve = [
            {
                **{key: float(line[key]) for key in ("step", "tokens", "seconds")},
                "flops": float(line["positions"] * config["sizes"]["flops_per_position"]),
                "loss": line["val_loss"],
            }
            for line in validated
            if line["rows"] == recipe["data.validation"]
        ]
        last = lines[-1] if lines else {"step": 0, "tokens": 0}
        return Outcome(
            folder,
            description,
            recipe,
            curve,
            last_step=last["step"],
            decayed=_decayed(config, lines),
            sizes=config["sizes"],
            hardware=f"{config['ranks']} × {config['device']}",
            epochs=last["tokens"] / (config["train_tokens"] or math.inf),
            scores=read_scores(folder, recipe[STEPS]),
            held_out={
                key[4:]: value for key, value in last_metrics(folder).items() if key.startswith("val_")
            },
        )
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OSError) as error:
        raise UsageError(
            f"A file in {folder} (config.json, metrics.jsonl or eval/) is not as the run wrote it: {error!r}."
        ) from error


def _history(folder: Path, description: Description, below: tuple[Path, ...]) -> list[dict[str, Any]]:
    """A run's validated lines and its last, after its parent's if it is a branch. Each names its validation `rows`."""
    changes = description.values["fingerprints"]["validation"]
    kept = _validated(folder, description.switch_step)
    if (last := last_metrics(folder)) and "val_loss" not in last:
        kept.append(last)
    lines = [
        {**line, "rows": next((rows for after, rows in reversed(changes) if after < line["step"]), None)}
        for line in kept
    ]
    if branch := description.values["branched_from"]:
        recorded = Path(branch["folder"])
        for parent in (folder.parent / recorded.name, recorded):  # they may have moved together
            if parent not in (folder, *below) and (parent / DESCRIPTION).is_file():
                earlier = _history(parent, Description.read(parent / DESCRIPTION), (folder, *below))
                return [line for line in earlier if line["step"] <= branch["step"] and lines] + lines
    return lines


def _validated(folder: Path, switch_step: int) -> list[dict[str, Any]]:
    """The lines with a held-out loss. Past `MAX_POINTS`, every second, fourth, ..., with the switch and the last."""
    kept: dict[int, dict[str, Any]] = {}
    stride, last = 1, {}
    for number, line in enumerate(line for line in read_metrics(folder) if "val_loss" in line):
        last = {number: {key: line[key] for key in USED if key in line}}
        if number % stride == 0 or line["step"] == switch_step:
            kept |= last
        if len(kept) > MAX_POINTS:
            stride *= 2
            kept = {n: point for n, point in kept.items() if n % stride == 0 or point["step"] == switch_step}
    return list((kept | last).values())


def _decayed(config: dict[str, Any], lines: list[dict[str, Any]]) -> bool:
    if phases := config["lr_phases"]:
        ends = phases["decay"] > 1 and phases["total"] <= config["training"]["steps"]
        return ends and config["lr_scheduler"]["min_lr_factor"] <= DECAYED
    return bool(lines) and lines[-1]["lr"] <= DECAYED * config["optimizer"]["lr"]
