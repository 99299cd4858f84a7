"""A run's lm-eval scores, named so that only like is compared with like."""

import json
from pathlib import Path
from typing import Any

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.folder import RunFolder

METRICS = ("acc_norm", "acc", "exact_match")  # a task that has one of these is scored by the first


def read_scores(folder: Path, step: int) -> dict[str, float]:
    """In percent. Of two evaluations that were made in the same way, the later counts."""
    scores = {}
    for path in RunFolder(folder).score_files().get(step, []):
        results = _read_json(path)
        config = results.get("config", {})
        loading = config.get("model_args") if isinstance(config.get("model_args"), dict) else {}
        if loading.get("edits"):  # those are another model's
            continue
        found = {task: picked for task, values in results["results"].items() if (picked := _metrics(values))}
        groups = results.get("group_subtasks", {})
        members = {task for group in found for task in groups.get(group, [])}
        for task in sorted(found.keys() - members):
            how = _departures(results.get("n-shot", {}).get(task), config.get("limit"), loading)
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


def _departures(shots: int | None, limit: int | None, loading: dict[str, Any]) -> list[str]:
    """How an evaluation differed from the default one."""
    how = [f"{shots}-shot"] if shots else []
    if limit:
        how.append(f"first {limit}")
    if loading.get("bos") is not None:
        how.append("with BOS" if loading["bos"] else "without BOS")
    if loading.get("dtype", "auto") not in ("auto", "float32"):
        how.append(loading["dtype"])
    if loading.get("max_length"):
        how.append(f"context {loading['max_length']}")
    return how


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object.")
    return content
