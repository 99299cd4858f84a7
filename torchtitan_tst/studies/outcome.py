"""Read what a run's dump folder says of its result."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan_tst.errors import UsageError
from torchtitan_tst.metrics_file import read_metrics
from torchtitan_tst.studies.recipe import SEEDS, STEPS, Recipe, recipe_of

VERSION = 1  # of config.json
DECAYED = 0.1  # of the peak learning rate, where cosine schedules commonly end
METRICS = ("acc_norm", "acc", "exact_match")  # a task's score is the first of these that it has


@dataclass(frozen=True)
class Outcome:
    folder: Path
    recipe: Recipe
    curve: list[dict[str, float]]  # the validated steps: step, flops, tokens, seconds and loss
    last_step: int
    decayed: bool
    sizes: dict[str, int]
    hardware: str
    epochs: float  # over all sources together. 0 where their size is unknown
    scores: dict[str, float]

    @property
    def seed(self) -> Any:
        """Runs with the same one can be paired. An unseeded run pairs with none."""
        seeds = tuple(self.recipe[key] for key in SEEDS)
        return self.folder if seeds[0] is None else seeds

    @property
    def finished(self) -> bool:
        return bool(self.curve) and self.curve[-1]["step"] == self.recipe[STEPS]

    @property
    def end(self) -> dict[str, float]:
        return self.curve[-1]


def read_outcomes(paths: list[Path]) -> list[Outcome]:
    """Each path is a dump folder, or a folder of them. Refuses runs whose losses do not compare."""
    folders: list[Path] = []
    for path in paths:
        inside = [file.parent for file in sorted(path.glob("*/metrics.jsonl"))]
        if not inside and not (path / "config.json").is_file():
            raise UsageError(f"{path} is neither a run's dump folder nor a folder of runs that have started.")
        folders += [path] if (path / "config.json").is_file() else inside
    runs = [read_outcome(folder) for folder in dict.fromkeys(folder.resolve() for folder in folders)]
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


def read_config(folder: Path) -> dict[str, Any]:
    config = _read_json(folder / "config.json")
    if isinstance(config.get("version"), int) and config["version"] > VERSION:
        raise UsageError(f"{folder} was made by a newer torchtitan-tst. Upgrade it to open this run.")
    if "fingerprints" not in config:
        raise UsageError(f"{folder} is not a run's dump folder: its config.json has no fingerprints.")
    return config


def read_outcome(folder: Path) -> Outcome:
    config = read_config(folder)
    try:
        recipe, lines = recipe_of(config), _history(folder, config, ())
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
            recipe,
            curve,
            last_step=last["step"],
            decayed=_decayed(config, lines),
            sizes=config["sizes"],
            hardware=f"{config['ranks']} × {config['device']}",
            epochs=last["tokens"] / (config["train_tokens"] or math.inf),
            scores=_scores(folder, recipe[STEPS]),
        )
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OSError) as error:
        raise UsageError(
            f"A file in {folder} (config.json, metrics.jsonl or eval/) is not as the run wrote it: {error!r}."
        ) from error


def _history(folder: Path, config: dict[str, Any], below: tuple[Path, ...]) -> list[dict[str, Any]]:
    """A run's lines, after those of the run that it branched from. Each names its validation `rows`."""
    changes = config["fingerprints"]["validation"]
    lines = [
        {**line, "rows": next((rows for after, rows in reversed(changes) if after < line["step"]), None)}
        for line in read_metrics(folder)
    ]
    if branch := config["branched_from"]:
        recorded = Path(branch["folder"])
        for parent in (folder.parent / recorded.name, recorded):  # they may have moved together
            if parent not in (folder, *below) and (parent / "config.json").is_file():
                earlier = _history(parent, read_config(parent), (folder, *below))
                return [line for line in earlier if line["step"] <= branch["step"] and lines] + lines
    return lines


def _decayed(config: dict[str, Any], lines: list[dict[str, Any]]) -> bool:
    if phases := config["lr_phases"]:
        ends = phases["decay"] > 1 and phases["total"] <= config["training"]["steps"]
        return ends and config["lr_scheduler"]["min_lr_factor"] <= DECAYED
    return bool(lines) and lines[-1]["lr"] <= DECAYED * config["optimizer"]["lr"]


def _scores(folder: Path, step: int) -> dict[str, float]:
    """The last step's lm-eval scores. A name says how it was scored, so only like meets like."""
    numbered = {
        int(match[1] or 1): path
        for path in folder.glob("eval/*.json")
        if (match := re.fullmatch(rf"step-{step}(?:-(\d+))?", path.stem))
    }
    scores = {}
    for _, path in sorted(numbered.items()):
        results = _read_json(path)
        found = {
            task: pick
            for task, values in results["results"].items()
            if (
                pick := [
                    (name, values[key]) for name in METRICS for key in values if key.startswith(f"{name},")
                ]
            )
        }
        groups = results.get("group_subtasks", {})
        members = {task for group in found for task in groups.get(group, [])}
        limit = results.get("config", {}).get("limit")
        for task in sorted(found.keys() - members):
            (metric, value), shots = found[task][0], results.get("n-shot", {}).get(task)
            how = [metric, *[f"{shots}-shot"] * bool(shots), *[f"first {limit}"] * bool(limit)]
            scores[f"{task} ({', '.join(how)})"] = 100 * float(value)
    return scores


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object.")
    return content
