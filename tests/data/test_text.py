"""Training on text that was not tokenized first."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from tests.data.support import checkpoint, job, open_sequences, run, same, stock_tokens, write_jsonl
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.errors import UsageError

pytestmark = pytest.mark.usefixtures("small_chunks")

PLAN = ReadPlan(seq_len=127, sequences_per_step=6, steps=50, switch_step=4, span=4)


@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
def test_ranks_share_out_each_document_once_an_epoch_in_a_new_order(
    text_folder, documents, stock_tokenizer, ranks
):
    batches, _ = run(job(6 // ranks, train=[text_folder]), stock_tokenizer, PLAN, 60, ranks)
    epochs = []
    for rank in range(ranks):
        tokens = torch.cat([batch.view(ranks, -1)[rank] for batch in batches]).tolist()
        read = stock_tokenizer.decode(tokens, skip_special_tokens=False)[3:].split("</s><s>")[:-1]
        size = len(set(read))
        first, second = read[:size], read[size : 2 * size]
        assert sorted(first) == sorted(second)
        assert first != second
        epochs += first
    assert sorted(epochs) == sorted(documents)


@pytest.mark.parametrize("plan", [PLAN, replace(PLAN, span=1, lookahead=5)], ids=["both", "output"])
def test_a_mix_of_text_and_shards_resumes_exactly(text_folder, stock_tokenizer, tmp_path, plan):
    np.save(tmp_path / "zeros.npy", np.zeros(999, np.uint16))
    config = job(1, train=[text_folder, tmp_path / "zeros.npy"], weights=[1, 1], skip_steps=["5-6"])
    unbroken, _ = run(config, stock_tokenizer, plan, 70, ranks=2)
    from_text = torch.stack([batch.any(1) for batch in unbroken])
    assert (from_text.sum(1) == 3).all()
    assert 0.4 < from_text[:, ::2].float().mean() < 0.6  # Neither rank is tied to one source.
    step, saved = 0, None
    for until in (3, 4, 5, 30, 70):
        batches, state = run(config, stock_tokenizer, plan, until, ranks=2, step=step, saved=saved)
        assert same(batches, unbroken[step:until])
        step, saved = until, checkpoint(tmp_path / str(until), state)


def test_skipped_steps_drop_their_text(text_folder, stock_tokenizer):
    plain, _ = run(job(train=[text_folder]), stock_tokenizer, PLAN, 10)
    skipped, _ = run(job(train=[text_folder], skip_steps=["6-8"]), stock_tokenizer, PLAN, 7)
    assert same(skipped, plain[:5] + plain[8:])


def test_other_ranks_or_other_text_are_refused(text_folder, stock_tokenizer, tmp_path):
    config = job(1, train=[shutil.copytree(text_folder, tmp_path / "text")])
    saved = checkpoint(tmp_path / "saved", run(config, stock_tokenizer, PLAN, 1)[1])
    with pytest.raises(UsageError, match=r"data-parallel ranks.*1 then, 2 now"):
        open_sequences(config, stock_tokenizer, PLAN, rank=1, ranks=2, step=1, saved=saved)
    path = tmp_path / "text" / "train-1.jsonl"
    path.write_bytes(path.read_bytes().replace(b" e", b" x"))  # of the same size
    with pytest.raises(UsageError, match=r"content of data\.train"):
        open_sequences(config, stock_tokenizer, PLAN, step=1, saved=saved)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
def test_epochs_are_estimated_from_a_sample(documents, stock_tokenizer, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("torchtitan_tst.data.loading.survey.CHUNK", 50_000)
    path, table = tmp_path / f"a.{suffix}", pa.table({"text": documents * 20})
    if suffix == "jsonl":
        write_jsonl(path, documents * 20)
    elif suffix == "parquet":
        pyarrow.parquet.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write(table)
    line = open_sequences(job(train=[path]), stock_tokenizer, PLAN).describe()[0]
    epochs = (4 * 4 + 46) * 6 * 128 / (20 * len(stock_tokens(stock_tokenizer, documents)))
    assert float(re.search(r"about (\S+) epochs", line)[1]) == pytest.approx(epochs, rel=0.15)


def test_a_wrong_field_is_met_at_construction(text_folder, stock_tokenizer):
    with pytest.raises(UsageError, match=r"no field 'body'.*data\.text_field"):
        open_sequences(job(train=[text_folder], text_field="body"), stock_tokenizer, PLAN)


def test_a_late_broken_line_stops_the_run_with_its_place(documents, stock_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("torchtitan_tst.data.loading.survey.CHUNK", 2000)
    with write_jsonl(tmp_path / "a.jsonl", documents).open("a") as file:
        file.write("oops")
    sequences = open_sequences(job(train=[tmp_path]), stock_tokenizer, PLAN)
    with pytest.raises(UsageError, match=r"^\S+a\.jsonl, line 301"):
        list(sequences)
    sequences.close()


def test_a_run_stopped_by_a_broken_line_goes_on_past_it(
    documents, stock_tokenizer, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("torchtitan_tst.data.loading.survey.CHUNK", 2000)
    path = write_jsonl(tmp_path / "a.jsonl", [*documents[:200], None, *documents[200:]])
    unbroken, _ = run(job(train=[path]), stock_tokenizer, PLAN, 20)
    path.write_text(path.read_text().replace('{"text": null}', "oops"))
    saved = checkpoint(tmp_path / "saved", run(job(train=[path]), stock_tokenizer, PLAN, 1)[1])
    with pytest.raises(UsageError, match=r"line 201.*data\.skip_broken_records"):
        run(job(train=[path]), stock_tokenizer, PLAN, 20, step=1, saved=saved)
    rest, _ = run(job(train=[path], skip_broken_records=True), stock_tokenizer, PLAN, 20, step=1, saved=saved)
    assert same(rest, unbroken[1:])
    assert "Left out a broken record, number 1" in caplog.text


def test_a_rank_with_no_text_is_refused_rather_than_left_to_hang(stock_tokenizer, tmp_path):
    config = job(1, train=[write_jsonl(tmp_path / "a.jsonl", ["only"])])
    with pytest.raises(UsageError, match="no text for rank 1"):
        run(config, stock_tokenizer, PLAN, 1, ranks=2)
