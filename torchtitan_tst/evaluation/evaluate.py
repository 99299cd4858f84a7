"""Score a model with lm-eval, and show, save and log the scores."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from copy import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_whole
from torchtitan_tst.hub.options import Loading, Scoring
from torchtitan_tst.runs.folder import RunFolder


class Score(NamedTuple):
    """One metric of one lm-eval task, with its standard error if it has one."""

    task: str
    metric: str
    value: float
    stderr: float | None


def evaluate(
    model: str | Path, tasks: Sequence[str], loading: Loading | None = None, **options: Any
) -> dict[str, Any]:
    """lm-eval's results, which are also printed. `options` are the fields of `Scoring`."""
    how = Scoring(**options)
    out = how.out
    if out and out.exists():
        raise UsageError(f"{out} exists already. Choose another --out, or remove it.")
    if how.wandb and not (find_spec("wandb") and RunFolder(Path(model)).wandb_run()):
        raise UsageError(
            "--wandb needs wandb installed, and the folder of a run with metrics.enable_wandb = true."
        )
    manager, names = find_tasks(tasks, how.data_dir)

    from lm_eval.utils import handle_non_serializable

    from torchtitan_tst.hub.load import load

    loaded = load(model, loading)
    results = _run(loaded, manager, names, how)
    results["config"] |= {
        "model": "hf",
        "tasks": names,
        "model_args": {
            "pretrained": loaded.name,
            **vars(loading or Loading()),
            "step": loaded.step,
            "max_length": how.max_length,
        },
    }
    text = json.dumps(results, indent=2, default=handle_non_serializable)
    results = json.loads(text)
    _show(results, loaded.cache_report)
    if out is None and loaded.run:
        out = RunFolder(loaded.run).new_score_file(loaded.step or 0, edited=bool(loaded.edits))
    if out:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            write_whole(out, text.encode() + b"\n")
        except OSError as error:
            raise UsageError(f"Cannot write {out}: {error.strerror}.") from error
        print(f"Saved {out}")
    if how.wandb:
        _log_to_wandb(Path(model), loaded.step, results)
    return results


def scored_steps(folder: RunFolder, names: Sequence[str], limit: int | None) -> set[int]:
    """The steps that have scores on all these tasks, named as `find_tasks` names them: in full, or with this limit."""

    def tasks_in(path: Path) -> list[str]:
        try:
            config = json.loads(path.read_bytes()).get("config", {})
        except ValueError as error:
            raise UsageError(f"{path} is damaged: {error}. Delete it to score its step again.") from error
        return config.get("tasks", []) if config.get("limit") in (None, limit) else []

    files = folder.score_files()
    return {step for step in files if set(names) <= {task for path in files[step] for task in tasks_in(path)}}


def find_tasks(tasks: Sequence[str], data_dir: Path | None) -> tuple[Any, list[str]]:
    """lm-eval's task manager, and its names for these tasks and suites."""
    if not (find_spec("lm_eval") and find_spec("accelerate")):
        raise UsageError("Evaluation needs lm-eval: in a clone, run pip install '.[eval]'.")
    if data_dir and not data_dir.is_dir():
        raise UsageError(f"There is no folder {data_dir} of evaluation data.")
    from torchtitan_tst.evaluation.tasks import known_tasks, task_manager

    return task_manager(), known_tasks(tasks, task_manager())


def _run(loaded: Any, manager: Any, names: list[str], how: Scoring) -> dict[str, Any]:
    from datasets.exceptions import DatasetsError
    from jinja2 import TemplateError
    from lm_eval import evaluator
    from transformers import PreTrainedTokenizerFast

    from torchtitan_tst.evaluation.scorer import Scorer
    from torchtitan_tst.evaluation.tasks import LocalFactory, check_examples

    scorer, data_dir = Scorer(loaded, how), how.data_dir
    manager = copy(manager)
    with tempfile.TemporaryDirectory() as bare:
        # The needle tasks open a tokenizer with trust_remote_code, so they get a folder with no code in it.
        PreTrainedTokenizerFast(tokenizer_object=loaded.tokenizer.backend_tokenizer).save_pretrained(bare)
        manager._factory = LocalFactory(data_dir, how.num_fewshot, bare, scorer.max_length)
        try:
            built = manager.load(names)
            for task in built["tasks"].values() if data_dir else ():
                check_examples(task, how.limit)
        except UsageError:
            raise
        except StopIteration as error:
            raise UsageError(f"A file of these tasks in {data_dir} is empty.") from error
        except ImportError as error:
            raise UsageError(
                f"{error}. For these tasks, run pip install '.[long-context]' in a clone."
            ) from error
        except (OSError, ValueError, KeyError, TypeError, DatasetsError, TemplateError) as error:
            advice = f"Check the files in {data_dir}." if data_dir else "Without internet, use --data-dir."
            raise UsageError(f"Cannot load the tasks: {error.__cause__ or error!r}. {advice}") from error
    for name, task in built["tasks"].items():
        new_tokens = (task.config.generation_kwargs or {}).get("max_gen_toks", scorer.max_gen_toks)
        if task.OUTPUT_TYPE == "generate_until" and new_tokens >= scorer.max_length:
            raise UsageError(
                f"{name} generates {new_tokens:,} tokens, and the model's context is {scorer.max_length:,}. "
                "Raise --max-length to go beyond it."
            )
    manager.load = lambda names: built
    evaluator.get_git_commit_hash = lambda: (
        None
    )  # it asks git about the current folder, which prints an error
    return evaluator.simple_evaluate(
        scorer,
        tasks=names,
        task_manager=manager,
        limit=how.limit,
        num_fewshot=how.num_fewshot,
        batch_size=how.batch_size,
        log_samples=False,
    )


def scores(results: dict[str, Any]) -> Iterator[Score]:
    """Every metric of every task and group in lm-eval's results."""
    for task, values in results["results"].items():
        for key, value in values.items():
            metric, _, kind = key.partition(",")
            if kind and not metric.endswith("_stderr") and isinstance(value, int | float):
                stderr = values.get(f"{metric}_stderr,{kind}")
                name = metric if kind == "none" else f"{metric} ({kind})"
                yield Score(task, name, value, stderr if isinstance(stderr, int | float) else None)


def _show(results: dict[str, Any], note: str | None) -> None:
    """A group that has a score of its own stands for its members, such as MMLU's 57 subjects."""
    found = list(scores(results))
    scored = {score.task for score in found}
    members = {
        task for group, tasks in results["group_subtasks"].items() if group in scored for task in tasks
    }
    table = Table("Task", "Shots", "Metric", "Value", "Std. error", box=None)
    for task, metric, value, stderr in found:
        if task not in members:
            error = "" if stderr is None else f"± {stderr:.4f}"
            table.add_row(task, str(results["n-shot"].get(task, "")), metric, f"{value:.4f}", error)
    Console(markup=False, emoji=False, highlight=False).print(table, *filter(None, [note]))


def _log_to_wandb(run_dir: Path, step: int | None, results: dict[str, Any]) -> None:
    import wandb

    known = RunFolder(run_dir).wandb_run()
    assert known is not None
    where: dict[str, Any] = {"entity": known.entity, "project": known.project}
    if known.project is None:  # a folder of the first release: as TorchTitan would name it today
        where = {"entity": os.getenv("WANDB_TEAM"), "project": os.getenv("WANDB_PROJECT", "torchtitan")}
    with wandb.init(id=known.id, resume="allow", dir=run_dir, **where) as run:
        # wandb's own step cannot go back to a checkpoint's.
        run.define_metric("eval/*", step_metric="eval/step")
        run.log({"eval/step": step, **{f"eval/{s.task}/{s.metric}": s.value for s in scores(results)}})
