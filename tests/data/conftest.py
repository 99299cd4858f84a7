import json
import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.data.support import make_documents, write_jsonl


@pytest.fixture(scope="session")
def documents() -> list[str]:
    return make_documents(300, random.Random(0))


def _train(folder: Path, documents: list[str], vocab_size: int) -> Path:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return folder


@pytest.fixture(scope="session")
def bpe_folder(tmp_path_factory, documents) -> Path:
    return _train(tmp_path_factory.mktemp("bpe"), documents, 1000)


@pytest.fixture(scope="session")
def other_bpe_folder(tmp_path_factory) -> Path:
    return _train(tmp_path_factory.mktemp("other"), make_documents(300, random.Random(1)), 1000)


@pytest.fixture(scope="session")
def stock_tokenizer(bpe_folder):
    from torchtitan.components.tokenizer import HuggingFaceTokenizer

    return HuggingFaceTokenizer(str(bpe_folder))


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory, documents) -> Path:
    folder = tmp_path_factory.mktemp("text")
    for number in range(4):
        write_jsonl(folder / f"train-{number}.jsonl", documents[75 * number : 75 * (number + 1)])
    return folder


@pytest.fixture
def small_chunks(monkeypatch):
    """Puts many chunk ends inside a small corpus."""
    for module in ("data.loading.stream", "data.loading.validation", "hosts.titan_toml.data.dataset"):
        monkeypatch.setattr(f"torchtitan_tst.{module}.CHUNK", 2000)
