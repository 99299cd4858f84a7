"""Text, a tokenizer and a scoring task to practise on, made from the source of Python's standard library."""

import glob
import json
import random
from pathlib import Path

from torchtitan_tst.demo.corpus import library_sources, train_tokenizer, write_jsonl
from torchtitan_tst.errors import UsageError

CHARACTERS, VOCAB = 12_000_000, 2048
HELD_OUT_MODULES = 12
QUESTIONS, CHOICES, CONTEXT_LINES = 200, 4, 2


def write_text(folder: Path, vocab_size: int) -> list[str]:
    """Write train.jsonl, held-out.jsonl and tokenizer/, and return the held-out texts."""
    texts = library_sources(CHARACTERS)
    held_out, train = texts[:HELD_OUT_MODULES], texts[HELD_OUT_MODULES:]
    write_jsonl(held_out, folder / "held-out.jsonl")
    write_jsonl(train, folder / "train.jsonl")
    train_tokenizer(train[::4], vocab_size, folder / "tokenizer")
    return held_out


def write_example(folder: Path) -> None:
    """`write_text`, and an lm-eval task that asks which line comes next in the held-out texts."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already. Choose another folder, or remove it.")
    questions = folder.absolute() / "next_line.jsonl"
    task = {
        "task": "next_line",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": glob.escape(str(questions))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc_norm", "aggregation": "mean", "higher_is_better": True}],
    }
    try:
        lines = (json.dumps(question) + "\n" for question in _questions(write_text(folder, VOCAB)))
        questions.write_text("".join(lines))
        (folder / "next_line.yaml").write_text(
            json.dumps(task, indent=1, ensure_ascii=False), "utf-8"
        )  # JSON is YAML
    except OSError as error:
        raise UsageError(f"Cannot write in {folder}: {error.strerror}.") from error


def _questions(texts: list[str]) -> list[dict[str, object]]:
    """Each has some lines of a module, and as its choices the true next line and lines from other places."""
    lines = [line for text in texts for line in text.splitlines() if 10 < len(line) < 70 and line.strip()]
    draw, questions = random.Random(0), []
    for place in draw.sample(range(CONTEXT_LINES, len(lines)), QUESTIONS):
        choices, answer = draw.sample(lines, CHOICES - 1), draw.randrange(CHOICES)
        choices.insert(answer, lines[place])
        context = "\n".join(lines[place - CONTEXT_LINES : place])
        questions.append({"context": context, "choices": [f"\n{line}" for line in choices], "answer": answer})
    return questions
