import pytest

from tests.hub.support import export_of, run_of, write_split
from torchtitan_tst.hub.load import load


@pytest.fixture(scope="session")
def stem_run(train):
    return run_of(train, "stem-up").folder


@pytest.fixture(scope="session")
def stem_export(train):
    return export_of(train, "stem-up")


@pytest.fixture(scope="session")
def stem(stem_export):
    """A test must leave it as it found it."""
    return load(stem_export)


@pytest.fixture(scope="session")
def evals(tmp_path_factory):
    """Made-up questions with the columns of the real data sets."""
    folder = tmp_path_factory.mktemp("evals")
    words = ["self", "return", "import os", "None", "class", "for x in y", "else", "raise"]
    piqa = [
        {"goal": f"def {first}", "sol1": second, "sol2": words[n % 7] * 2, "label": n % 2}
        for n, (first, second) in enumerate((a, b) for a in words[:3] for b in words)
    ]
    write_split(folder / "piqa/validation.jsonl.gz", piqa)
    mmlu = [{"question": word, "choices": words[:4], "answer": n % 4} for n, word in enumerate(words)]
    sums = [{"question": f"{n}+1", "answer": f"#### {n + 1}"} for n in range(6)]
    for path, rows in {
        "mmlu/anatomy/test": mmlu,
        "mmlu/anatomy/dev": mmlu,
        "gsm8k/test": sums,
        "gsm8k/train": sums,
    }.items():
        write_split(folder / f"{path}.jsonl.gz", rows)
    return folder
