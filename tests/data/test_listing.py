"""Which files an entry takes in, and what the user is told of the others."""

import gzip
import json
import re
import shutil
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest

from tests.data.support import checkpoint, job, open_sequences, run, same, warnings_of, write_jsonl
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.text.files import find_data
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError

PLAN = ReadPlan(15, 2, 4)


def make(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}))


def found(folder, entry="", training=True):
    listing = find_data(str(folder / entry), Pins(), training=training)
    paths = [*listing.shards, *listing.texts]
    return [str(getattr(path, "path", path)).removeprefix(f"{folder}/") for path in paths], listing.notes


@pytest.mark.parametrize(
    ("kept", "left_out"),
    [
        (["train.jsonl"], ["test.jsonl", "validation.jsonl"]),
        (["data/train-00000-of-00001.parquet"], ["data/test-00000-of-00001.parquet"]),
        (["contest.jsonl", "part-0.jsonl", "train_valid.jsonl"], ["Held-Out/0.jsonl", "dev1.jsonl"]),
        (["books.jsonl", "c4-train.0.json"], ["books-val.jsonl", "c4-validation.0.json"]),
        (["train-00000-of-00001-2a1df75c6bce91ab.parquet"], ["test-00000-of-00001-8c7c51afc6d45980.parquet"]),
        (["train/part-0.json"], ["test/wiki_eval.jsonl", "validation/c4-validation.json"]),
        (["test-suites/train.jsonl"], ["test-suites/val.jsonl"]),
        (["fineweb_train_000001.bin"], ["fineweb_val_000000.bin"]),
        (["wiki.train.txt"], ["wiki.test.txt"]),
        (["train/1.txt"], ["test/1.txt"]),
        (["Test cricket.txt", "Train.txt", "tests/guide.md"], []),
        (["test-0.jsonl", "test-1.jsonl"], []),
        (["a.jsonl"], ["tokenizer/merges.txt", "tokenizer/tokenizer.json"]),
    ],
)
def test_a_data_sets_other_splits_are_left_out_and_named(tmp_path, kept, left_out):
    folder = tmp_path / "my-test-corpus"
    make(folder, kept + left_out)
    for entry in "", "**":
        names, notes = found(folder, entry)
        assert names == kept and bool(notes) == bool(left_out)
        assert all(name in notes[0] for name in left_out)
    for name in left_out:  # as the note advises
        assert found(folder, name)[0] == [name]


def test_a_title_with_such_a_word_is_kept_and_named(tmp_path):
    make(tmp_path, kept := ["cooking/0.jsonl", "dev.to/0.jsonl", "game-dev/0.jsonl"])
    names, (note,) = found(tmp_path)
    assert names == kept and note.endswith("held-out data: dev.to/0.jsonl, game-dev/0.jsonl.")


def test_validation_takes_every_split_and_entries_named_one_by_one_are_kept(tmp_path, stock_tokenizer):
    make(tmp_path, ["train.jsonl", "test.jsonl"])
    assert len(found(tmp_path, training=False)[0]) == 2
    assert "like held-out data: test.jsonl" in warnings_of(job(train=tmp_path.glob("*")), stock_tokenizer)


@pytest.mark.parametrize("name", ["corpus-val", "aside", "corpus/inside"])
def test_our_own_held_out_folder_is_not_trained_on(text_folder, bpe_folder, stock_tokenizer, tmp_path, name):
    options = {"validation_fraction": 0.2, "validation_out": tmp_path / name}
    train, _ = tokenize([text_folder], bpe_folder, tmp_path / "corpus", **options)
    config = job(train=[tmp_path], validation=[tmp_path / name])
    assert f"of its {train.tokens:,}" in open_sequences(config, stock_tokenizer, PLAN).describe()[0]
    assert "OVERLAP" not in warnings_of(config, stock_tokenizer)


@pytest.mark.parametrize("text", ["a.jsonl", "book.txt"])
def test_text_with_a_token_file_under_it_is_refused_and_either_can_be_named(tmp_path, text):
    make(tmp_path, texts := [f"a/{text}", f"b/{text}"])
    (tmp_path / "old").mkdir()
    np.save(tmp_path / "old" / "ids.npy", np.arange(100))
    with pytest.raises(UsageError, match="both text") as error:
        found(tmp_path)
    advised = re.findall(r'"([^"]+)"', str(error.value))
    assert [found(tmp_path, entry)[0] for entry in advised] == [texts, ["old/ids.npy"]]


def test_notes_beside_token_files_are_only_reported(tmp_path):
    make(tmp_path, ["notes.txt", "stats.json", "README.md", "tokenizer/tokenizer.json"])
    np.save(tmp_path / "ids.npy", np.arange(1000))
    names, notes = found(tmp_path)
    assert names == ["ids.npy"] and notes[0].endswith("leaving out notes.txt, stats.json.")


@pytest.mark.parametrize("twin", ["a.jsonl.gz", "a.parquet"])
def test_a_file_beside_its_own_copy_is_refused(tmp_path, bpe_folder, stock_tokenizer, twin):
    path = write_jsonl(tmp_path / "a.jsonl", ["tea"])
    (tmp_path / twin).write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(UsageError, match="read twice"):
        open_sequences(job(train=[tmp_path]), stock_tokenizer, PLAN)
    with pytest.raises(UsageError, match="read twice") as error:
        tokenize([tmp_path], bpe_folder, tmp_path / "out")
    if twin.endswith("gz"):
        assert (
            tokenize(re.findall(r'"([^"]+)"', str(error.value)), bpe_folder, tmp_path / "out")[0].documents
            == 1
        )


def test_copies_under_other_names_are_reported(tmp_path, text_folder, bpe_folder, stock_tokenizer, caplog):
    folder = shutil.copytree(text_folder, tmp_path / "text")
    shutil.copy(folder / "train-1.jsonl", folder / "z (1).jsonl")
    assert "z (1).jsonl seems to be a copy" in warnings_of(job(train=[folder]), stock_tokenizer)
    tokenize([folder], bpe_folder, tmp_path / "a")
    assert "z (1).jsonl seems to be a copy" in caplog.text
    both = job(train=[tmp_path / "a", shutil.copytree(tmp_path / "a", tmp_path / "b")])
    assert "seems to be a copy" in warnings_of(both, stock_tokenizer)


@pytest.mark.parametrize("name", ["more.npy", "extra/more.npy", "part-00009-0000.npy"])
def test_shards_added_to_a_tokenized_folder(text_folder, bpe_folder, stock_tokenizer, tmp_path, name):
    out, config = tmp_path / "tokens", job(train=[tmp_path / "tokens"])
    tokens = tokenize([text_folder], bpe_folder, out)[0].tokens
    unbroken, _ = run(config, stock_tokenizer, PLAN, 4)
    saved = checkpoint(tmp_path / "saved", run(config, stock_tokenizer, PLAN, 2)[1])
    (out / name).parent.mkdir(exist_ok=True)
    np.save(out / name, np.arange(100))
    with pytest.raises(UsageError, match=f"{name} was added.*a folder of their own"):
        open_sequences(config, stock_tokenizer, PLAN)
    assert same(run(config, stock_tokenizer, PLAN, 4, step=2, saved=saved)[0], unbroken[2:])
    both = job(train=[out, (out / name).rename(tmp_path / "more.npy")])
    assert f"of its {tokens + 100:,}" in open_sequences(both, stock_tokenizer, PLAN).describe()[0]


def test_validation_that_overlaps_training_is_announced(text_folder, bpe_folder, stock_tokenizer, tmp_path):
    def overlaps(train, validation):
        return "VALIDATION OVERLAPS TRAINING" in warnings_of(
            job(train=[train], validation=[validation]), stock_tokenizer
        )

    whole, split, small = tmp_path / "whole", tmp_path / "split", tmp_path / "small"
    tokenize([text_folder], bpe_folder, whole)
    tokenize([text_folder], bpe_folder, split, validation_fraction=0.2)
    tokenize([text_folder], bpe_folder, small, validation_fraction=0.1)
    copy = shutil.copy(text_folder / "train-2.jsonl", tmp_path / "held.jsonl")
    np.save(tmp_path / "ids.npy", np.arange(100))
    assert overlaps(whole, whole) and overlaps(text_folder, text_folder)
    assert overlaps(text_folder, copy) and overlaps(whole, copy) and overlaps(text_folder, f"{split}-val")
    assert overlaps(whole, f"{split}-val") and overlaps(small, f"{split}-val")
    assert overlaps(tmp_path / "ids.npy", shutil.copy(tmp_path / "ids.npy", tmp_path / "again.npy"))
    assert not overlaps(split, f"{split}-val") and not overlaps(split, f"{small}-val")
    assert not overlaps(whole, write_jsonl(tmp_path / "other.jsonl", ["other"]))


def test_one_entry_in_both_lists_does_not_excuse_an_accident(text_folder, stock_tokenizer, tmp_path):
    meant = write_jsonl(tmp_path / "a.jsonl", ["tea"])
    with pytest.raises(UsageError, match=r"train-1\.jsonl, which data\.validation holds out"):
        warnings_of(
            job(train=[meant, text_folder], validation=[meant, text_folder / "train-1.jsonl"]),
            stock_tokenizer,
        )


def test_a_run_that_will_repeat_a_source_is_told(tmp_path, stock_tokenizer):
    for name, size in ("a", 64), ("b", 63):
        np.save(tmp_path / f"{name}.npy", np.arange(size))
    config = job(train=[tmp_path / "a.npy", tmp_path / "b.npy"], weights=[1, 1])
    (warning,) = open_sequences(config, stock_tokenizer, PLAN).warnings()
    assert "REPEATS" in warning and "b.npy, it reads 1.016 epochs" in warning
    assert open_sequences(config, stock_tokenizer, replace(PLAN, steps=3)).warnings() == []


def test_a_run_that_version_1_began_keeps_its_files_and_tokens(tmp_path, stock_tokenizer):
    (folder := tmp_path / "text").mkdir()
    files = [
        write_jsonl(folder / f"{name}.jsonl", [f"{name} <s>{n}</s>" for n in range(9)])
        for name in ("test", "train")
    ]
    as_it_read = job(train=files, parse_special_tokens=True)
    unbroken, _ = run(as_it_read, stock_tokenizer, PLAN, 9)
    listing = ["text", *((file.name, file.stat().st_size) for file in files)]
    settings = {"kind": "data.train", "files": [sha256(repr(listing).encode()).hexdigest()[:16]], "ranks": 1}
    order = {
        "version": 1,
        "settings": settings,
        "skips": [],
        "superposition_rows": 0,
        "next_token_rows": 4,
        "span": 1,
    }
    state, step = run(as_it_read, stock_tokenizer, PLAN, 2)[1] | {"order": json.dumps(order)}, 2
    for until in 5, 9:
        saved = checkpoint(tmp_path / str(step), state)
        batches, state = run(job(train=[folder]), stock_tokenizer, PLAN, until, step=step, saved=saved)
        assert same(batches, unbroken[step:until])
        step = until
