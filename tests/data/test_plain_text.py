"""A special token's name inside a document is text, unless the user says that it is a marker."""

import json
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torchtitan.components.tokenizer import HuggingFaceTokenizer

from tests.data.support import (
    VOCAB,
    checkpoint,
    folder_tokens,
    job,
    open_sequences,
    run,
    stock_tokens,
    write_jsonl,
)
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.data.sequences import survey_of, validation_sequences

TEXT = "Was <s>12</s>, now 9."
PLAN = ReadPlan(15, 2, 4)


def save(tokenizer, folder, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": "</s>", **config})
    )


@pytest.mark.parametrize("parse", [False, True])
def test_tokenizing_training_and_validation_agree(tmp_path, bpe_folder, stock_tokenizer, parse):
    path = write_jsonl(tmp_path / "a.jsonl", [TEXT] * 20)
    tokenize([path], bpe_folder, tmp_path / "tokens", parse_special_tokens=parse)
    tokens = folder_tokens(tmp_path / "tokens")
    assert tokens.count(0) == tokens.count(1) == (40 if parse else 20)
    assert stock_tokenizer.decode(tokens, skip_special_tokens=False) == f"<s>{TEXT}</s>" * 20
    config = job(train=[path], validation=[path], parse_special_tokens=parse)
    assert torch.cat(run(config, stock_tokenizer, PLAN, 2)[0]).flatten().tolist() == tokens[:64]
    survey = survey_of(config, stock_tokenizer, VOCAB, None)
    held_out = validation_sequences(
        config, stock_tokenizer, survey, vocab_size=VOCAB, dp_rank=0, dp_world_size=1
    )
    assert next(iter(held_out)).flatten().tolist() == tokens[:32]


def test_training_dataset_stays_as_stock(tmp_path, stock_tokenizer, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")
    write_jsonl(tmp_path / "train.jsonl", [TEXT] * 20)
    (batch,), _ = run(job(dataset_path=tmp_path), stock_tokenizer, PLAN, 1)
    assert batch.flatten().tolist() == stock_tokens(stock_tokenizer, [TEXT] * 20)[:32]


def test_a_run_cannot_change_its_way(text_folder, stock_tokenizer, tmp_path):
    saved = checkpoint(tmp_path, run(job(train=[text_folder]), stock_tokenizer, PLAN, 1)[1])
    with pytest.raises(UsageError, match=r"data\.parse_special_tokens has changed"):
        open_sequences(
            job(train=[text_folder], parse_special_tokens=True), stock_tokenizer, PLAN, step=1, saved=saved
        )


def test_ordinary_added_tokens_stay_whole(tmp_path, bpe_folder):
    tokenizer = Tokenizer.from_file(str(bpe_folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "    "])
    think, spaces = tokenizer.token_to_id("<think>"), tokenizer.token_to_id("    ")
    save(tokenizer, tmp_path, added_tokens_decoder={think: {"content": "<think>", "special": False}})
    path = write_jsonl(tmp_path / "a.jsonl", ["<think>    "] * 20)
    tokenize([path], tmp_path, tmp_path / "tokens")
    (batch,), _ = run(job(train=[path]), HuggingFaceTokenizer(str(tmp_path)), PLAN, 1)
    assert folder_tokens(tmp_path / "tokens")[:32] == batch.flatten().tolist() == [0, think, spaces, 1] * 8


def test_a_folder_of_vocabulary_and_merges_gives_a_run_the_tokens_of_tst_tokenize(tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    (folder / "vocab.json").write_text(json.dumps({"#": 0, "##": 1, "a": 2}))
    (folder / "merges.txt").write_text("#version: 0.2\n# #\n")
    path = write_jsonl(tmp_path / "a.jsonl", ["##a"] * 20)
    tokenize([path], folder, tmp_path / "tokens")
    (batch,), _ = run(job(train=[path]), HuggingFaceTokenizer(str(folder)), PLAN, 1)
    assert folder_tokens(tmp_path / "tokens")[:32] == batch.flatten().tolist() == [1, 2] * 16


def test_a_marker_that_is_also_ordinary_text_leaves_the_tokenizer_the_same(tmp_path, bpe_folder, text_folder):
    save(Tokenizer.from_file(str(bpe_folder / "tokenizer.json")), tmp_path, eos_token="\n")
    tokenize([text_folder], tmp_path, tmp_path / "tokens")
    assert open_sequences(
        job(train=[tmp_path / "tokens"]), HuggingFaceTokenizer(str(tmp_path)), PLAN
    ).describe()


@pytest.mark.parametrize("kind", ["unigram", "whole words"])
def test_a_vocabulary_that_holds_its_markers_as_pieces_spells_them_too(tmp_path, kind):
    names, rng = ["<s>", "</s>", "<unk>", *"<>/sab "], random.Random(0)
    if kind == "unigram":
        tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in names], 2))
    else:
        tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(" ", "isolated"), decoders.Fuse()
    save(tokenizer, tmp_path)
    texts = ["".join(rng.choices(["<s>", "</s>", " ", "a", "<", "s>"], k=8)) for _ in range(200)]
    tokenize([write_jsonl(tmp_path / "a.jsonl", texts)], tmp_path, tmp_path / "tokens")
    expected = [token for text in texts for token in (0, *map(names.index, text), 1)]
    assert folder_tokens(tmp_path / "tokens") == expected
