"""Held-out sequences."""

import numpy as np
import pytest
import torch

from tests.data.support import VOCAB, job, same, stock_tokens
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.data.sequences import survey_of, validation_sequences

pytestmark = pytest.mark.usefixtures("small_chunks")


def rows_of(config, tokenizer, ranks):
    survey = survey_of(config, tokenizer, VOCAB, None)
    loaders = [
        validation_sequences(config, tokenizer, survey, vocab_size=VOCAB, dp_rank=rank, dp_world_size=ranks)
        for rank in range(ranks)
    ]
    passes = [list(loader) for loader in loaders]
    assert len({len(batches) for batches in passes}) == 1
    assert same(passes[0], loaders[0])
    stacked = torch.stack([batch for batches in passes for batch in batches])
    assert (stacked.shape[1:], stacked.dtype) == ((4, 100), torch.int64)
    return sorted(sequence for sequence in stacked.flatten(0, 1).tolist() if sequence != [-100] * 100)


@pytest.fixture(params=["shards", "text", "dataset"])
def config(request, text_folder, bpe_folder, tmp_path, monkeypatch):
    if request.param == "shards":
        tokenize([text_folder], bpe_folder, tmp_path)
    config = job(
        4, 99, validation={"shards": [tmp_path], "text": [text_folder], "dataset": []}[request.param]
    )
    config.validation.dataset, config.validation.dataset_path = "c4_test", str(text_folder)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")
    return config


@pytest.mark.parametrize("steps", [-1, 1, 5, 1000])
def test_the_rows_are_the_same_on_any_number_of_ranks(config, stock_tokenizer, documents, steps):
    tokens = stock_tokens(stock_tokenizer, documents)
    every = sorted(tokens[start : start + 100] for start in range(0, len(tokens) - 99, 100))
    config.validation.steps = steps
    sequences = rows_of(config, stock_tokenizer, 1)
    assert sequences == rows_of(config, stock_tokenizer, 5)
    if steps in (-1, 1000):
        assert sequences == every
    else:
        assert len(set(map(tuple, sequences)) & set(map(tuple, every))) == len(sequences) == 4 * steps


def test_a_few_rows_are_spread_over_the_shards(stock_tokenizer, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(800))
    config = job(4, 99, validation=[tmp_path])
    config.validation.steps = 1
    assert [sequence[0] for sequence in rows_of(config, stock_tokenizer, 1)] == [0, 200, 400, 600]


def test_too_little_or_too_much_is_refused(text_folder, stock_tokenizer, tmp_path, monkeypatch):
    np.save(tmp_path / "tokens.npy", np.arange(99))
    config = job(4, 99, train=[text_folder], validation=[tmp_path])
    with pytest.raises(UsageError, match=r"99 tokens.*validation\.seq_len"):
        rows_of(config, stock_tokenizer, 1)
    monkeypatch.setattr("torchtitan_tst.data.loading.validation.MAX_TEXT_TOKENS", 1000)
    with pytest.raises(UsageError, match=r"validation\.steps"):
        rows_of(job(validation=[text_folder]), stock_tokenizer, 1)
