"""The papers' suites, and lm-eval's tasks with their data taken from a local folder."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from glob import escape
from itertools import islice
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory

from torchtitan_tst.errors import UsageError

_BOTH_PAPERS = ["arc_easy", "arc_challenge", "boolq", "hellaswag", "openbookqa", "piqa", "winogrande"]
SUITES = {
    "tst": [*_BOTH_PAPERS, "mmlu"],
    "stem": [*_BOTH_PAPERS, "social_iqa"],
    "stem-midtraining": ["mmlu", "gsm8k", "bbh", "musr"],
    "stem-long-context": ["longbench", "niah"],
    "musr": ["leaderboard_musr"],
    "niah": ["niah_single_1", "niah_single_2", "niah_single_3"],
}
HAYSTACKS = [4096, 8192, 16384, 32768, 65536, 131072]  # the lengths that lm-eval has a metric for
SPLITS = ("test_split", "validation_split", "training_split", "fewshot_split")


task_manager = cache(TaskManager)  # it reads thousands of files


def expand(names: Sequence[str]) -> list[str]:
    """Suites replaced by their tasks, each once. A name may be several, with commas between."""
    parts = [part.strip() for name in names for part in name.split(",") if part.strip()]
    return list(
        dict.fromkeys(task for part in parts for task in (expand(SUITES[part]) if part in SUITES else [part]))
    )


def known_tasks(names: Sequence[str], manager: TaskManager) -> list[str]:
    """Expand suites and patterns into task names, each once. Raise `UsageError` for a name that matches none."""
    tasks: list[str] = []
    for name in expand(names):
        found = [name] if name.endswith(".yaml") and Path(name).is_file() else manager.match_tasks([name])
        if not found:
            close = get_close_matches(name, [*SUITES, *manager.all_tasks], n=1)
            raise UsageError(
                f"lm-eval has no task {name!r}." + "".join(f" Did you mean {task}?" for task in close)
            )
        tasks += found
    if not tasks:
        raise UsageError(f"Name at least one task, or a suite: {', '.join(SUITES)}.")
    return list(dict.fromkeys(tasks))


class LocalFactory(TaskFactory):
    """Every task's config passes through here, however deep in a group it is."""

    def __init__(self, data_dir: Path | None, fewshot: int | None, tokenizer: str, max_length: int) -> None:
        self.haystacks = [length for length in HAYSTACKS if length <= max_length]
        super().__init__(meta={"tokenizer": tokenizer, "max_seq_lengths": self.haystacks})
        self.data_dir, self.fewshot = data_dir, fewshot

    def _load_full_config(self, entry: Any, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
        config = super()._load_full_config(entry, overrides)
        if "longcxt" in config.get("tag", ()) and not self.haystacks:
            raise UsageError(f"{entry.name} needs a context of {HAYSTACKS[0]:,} tokens. Raise --max-length.")
        if self.data_dir is None or not config.get(
            "dataset_path"
        ):  # a group, or a task that makes its own data
            return config
        files = _split_files(self.data_dir, entry.name)
        shots = config.get("num_fewshot") if self.fewshot is None else self.fewshot
        examples = config.get("fewshot_config") or {}
        needed = [config.get("test_split") or config.get("validation_split")]
        if shots and not examples.get("samples"):  # from any other split, the score is not the official one
            needed.append(
                examples.get("split") or config.get("fewshot_split") or config.get("training_split")
            )
        for split in filter(None, needed):
            if split not in files:
                raise UsageError(
                    f"{entry.name} needs a {split}.jsonl.gz, and {self.data_dir} has none for it."
                )
        return {
            **config,
            **{key: None for key in SPLITS if config.get(key) not in files},
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": files},
        }


def _split_files(data_dir: Path, task: str) -> dict[str, str]:
    """`mmlu_anatomy` is in `mmlu_anatomy/` or in `mmlu/anatomy/`."""
    nested = [f"{task[:place]}/{task[place + 1 :]}" for place, letter in enumerate(task) if letter == "_"]
    for folder in (data_dir / name for name in (task, *nested)):
        if paths := [*folder.glob("*.jsonl"), *folder.glob("*.jsonl.gz")]:
            return {path.name.partition(".")[0]: escape(str(path)) for path in paths if path.name[0] != "."}
    raise UsageError(f"{data_dir} has no data for {task}. Put it in {data_dir / task}/SPLIT.jsonl.gz.")


def check_examples(task: Any, limit: int | None) -> None:
    """lm-eval would put "None" in a prompt, and count an answer that is no choice, such as "1", as a miss."""
    config = task.config
    templates = " ".join(
        part
        for part in (config.doc_to_text, config.doc_to_choice, config.doc_to_target)
        if isinstance(part, str)
    )
    used = set(re.findall(r"\w+", templates))
    has_one_answer = task.OUTPUT_TYPE == "multiple_choice" and not (
        task.multiple_input or task.multiple_target
    )
    for number, example in enumerate(islice(task.eval_docs, limit), 1):
        if empty := [key for key, value in example.items() if value is None and key in used]:
            raise ValueError(f"Example {number} of {config.task} has no {empty[0]}")
        if has_one_answer:
            answer, choices = task.doc_to_target(example), task.doc_to_choice(example)
            if not (answer in range(len(choices)) if type(answer) is int else answer in choices):
                raise ValueError(
                    f"Example {number} of {config.task} has the answer {answer!r}, which is not a choice"
                )
