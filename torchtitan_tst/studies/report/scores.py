"""A run's lm-eval scores, named so that only like is compared with like."""

from pathlib import Path
from typing import Any

from pydantic import AliasPath, BaseModel, Field, ValidationError

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.folder import RunFolder

METRICS = ("acc_norm", "acc", "exact_match")  # a task that has one of these is scored by the first
LOADING = ("config", "model_args")  # how `tst eval` opened the model


class _ScoreFile(BaseModel):
    """What a report needs of lm-eval's results."""

    results: dict[str, dict[str, Any]]
    group_subtasks: dict[str, list[str]] = {}
    shots: dict[str, int | None] = Field({}, alias="n-shot")
    limit: int | float | None = Field(None, validation_alias=AliasPath("config", "limit"))
    edits: list[str] | None = Field(None, validation_alias=AliasPath(*LOADING, "edits"))
    bos: bool | None = Field(None, validation_alias=AliasPath(*LOADING, "bos"))
    dtype: str | None = Field(None, validation_alias=AliasPath(*LOADING, "dtype"))
    max_length: int | None = Field(None, validation_alias=AliasPath(*LOADING, "max_length"))


def read_scores(folder: Path, step: int) -> dict[str, float]:
    """In percent. Of two evaluations that were made in the same way, the later counts."""
    scores = {}
    for path in RunFolder(folder).score_files().get(step, []):
        file = _read(path)
        if file.edits:  # those are another model's
            continue
        found = {task: picked for task, values in file.results.items() if (picked := _metrics(values))}
        members = {task for group in found for task in file.group_subtasks.get(group, [])}
        for task in sorted(found.keys() - members):
            how = _departures(file, task)
            for metric, value in found[task].items():
                scores[f"{task} ({', '.join([metric, *how])})"] = 100 * value
    return scores


def _metrics(values: dict[str, Any]) -> dict[str, float]:
    """Tasks such as LongBench's have metrics of their own. The needle tasks have one a length, −1 where not run."""
    numbers = [(key.partition(",")[0], value) for key, value in values.items() if "," in key]
    for name in METRICS:
        if found := [float(value) for metric, value in numbers if metric == name]:
            return {name: found[0]}
    return {
        metric: float(value)
        for metric, value in numbers
        if not metric.endswith("_stderr") and isinstance(value, int | float) and 0 <= value <= 1
        if "perplexity" not in metric and metric != "bits_per_byte"
    }


def _departures(file: _ScoreFile, task: str) -> list[str]:
    """How an evaluation differed from the default one."""
    how = [f"{shots}-shot"] if (shots := file.shots.get(task)) else []
    if file.limit:
        how.append(f"first {file.limit}")
    if file.bos is not None:
        how.append("with BOS" if file.bos else "without BOS")
    if file.dtype and file.dtype not in ("auto", "float32"):
        how.append(file.dtype)
    if file.max_length:
        how.append(f"context {file.max_length}")
    return how


def _read(path: Path) -> _ScoreFile:
    try:
        return _ScoreFile.model_validate_json(path.read_text("utf-8-sig"))
    except ValidationError as error:
        problem = error.errors()[0]
        why = ": ".join(map(str, [*problem["loc"], problem["msg"]]))
        raise UsageError(f"{path} does not hold lm-eval's results: {why}.") from error
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error
