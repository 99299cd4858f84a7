"""`training.dataset` and a train spec's own loader, against TorchTitan's loader itself."""

from dataclasses import replace
from itertools import islice
from operator import itemgetter

import pytest
import torch
from datasets import load_dataset
from torchtitan.components.dataloader import ParallelAwareDataloader
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS, build_text_dataloader

from tests.data.support import checkpoint, job, open_sequences, run, same
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.errors import UsageError

pytestmark = pytest.mark.usefixtures("small_chunks")

PLAIN = ReadPlan(seq_len=255, sequences_per_step=4, steps=100)
TST = replace(PLAIN, switch_step=7, span=3)


@pytest.fixture(params=["table", "streamed"])
def config(request, text_folder, monkeypatch, tmp_path_factory):
    def load(path):
        cache = str(tmp_path_factory.getbasetemp() / "datasets")
        return load_dataset(path, split="train", streaming=request.param == "streamed", cache_dir=cache)

    monkeypatch.setitem(DATASETS, "local", DatasetConfig(str(text_folder), load, itemgetter("text")))
    config = job(seq_len=255)
    config.training.dataset = "local"
    return config


def stock(config, tokenizer, steps, ranks=2):
    """TorchTitan's own global batches, and its state after them."""
    by_rank, state = [], {}
    for rank in range(ranks):
        loader = build_text_dataloader(ranks, rank, tokenizer, config)
        by_rank.append([torch.cat([x["input"], y[:, -1:]], 1) for x, y in islice(loader, steps)])
        state |= loader.state_dict()
    return [torch.cat(shares) for shares in zip(*by_rank, strict=True)], state


def test_rows_equal_stock_over_several_epochs(config, stock_tokenizer):
    assert same(run(config, stock_tokenizer, PLAIN, 60, ranks=2)[0], stock(config, stock_tokenizer, 60)[0])


@pytest.mark.parametrize("plan", [TST, replace(TST, span=1, lookahead=3)], ids=["both", "output"])
def test_superposition_consumes_the_same_stream_without_a_gap(config, stock_tokenizer, plan):
    expected = torch.cat([batch[:2].flatten() for batch in stock(config, stock_tokenizer, 30)[0]])
    place = 0
    for step, batch in enumerate(run(config, stock_tokenizer, plan, 12, ranks=2)[0], 1):
        consumed, ahead = (256 * plan.span, plan.lookahead) if step <= 7 else (256, 0)
        for sequence in batch[:2]:
            assert torch.equal(sequence, expected[place : place + consumed + ahead])
            place += consumed


def test_resuming_again_and_again_equals_an_unbroken_run(config, stock_tokenizer, tmp_path):
    unbroken, _ = run(config, stock_tokenizer, TST, 45, ranks=2)
    step, saved = 0, None
    for until in (6, 7, 8, 9, 30, 45):
        batches, state = run(config, stock_tokenizer, TST, until, ranks=2, step=step, saved=saved)
        assert same(batches, unbroken[step:until])
        step, saved = until, checkpoint(tmp_path / str(until), state)


@pytest.mark.parametrize("step", [3, 28])
def test_a_stock_checkpoint_resumes_exactly(config, stock_tokenizer, tmp_path, step):
    unbroken, _ = stock(config, stock_tokenizer, step + 8)
    saved = checkpoint(tmp_path / "stock", stock(config, stock_tokenizer, step)[1])
    for stop in (step, step + 1):  # Ours is saved while the stock buffer is unread, and after.
        first, state = run(config, stock_tokenizer, PLAIN, stop, ranks=2, step=step, saved=saved)
        ours = checkpoint(tmp_path / str(stop), state)
        rest, _ = run(config, stock_tokenizer, PLAIN, step + 8, ranks=2, step=stop, saved=ours)
        assert same(first + rest, unbroken[step:])
    with pytest.raises(UsageError, match=r"data-parallel ranks.*2 then, 1 now"):
        open_sequences(config, stock_tokenizer, PLAIN, step=step, saved=saved)


def test_a_tokenizer_of_the_users_own(config):
    class Bytes(BaseTokenizer):
        def encode(self, text, add_bos, add_eos):
            return [256] * add_bos + list(text.encode())

        def decode(self, ids):
            return bytes(ids).decode()

        def get_vocab_size(self):
            return 257

    assert same(run(config, Bytes(), PLAIN, 5, ranks=2)[0], stock(config, Bytes(), 5)[0])


@pytest.mark.parametrize("config", ["table"], indirect=True)
def test_stock_workers_are_kept_with_superposition_off(config, stock_tokenizer):
    config.training.dataloader.num_workers = 2
    assert same(run(config, stock_tokenizer, PLAIN, 4, ranks=2)[0], stock(config, stock_tokenizer, 4)[0])


def counting_loader(dp_world_size, dp_rank, tokenizer, job_config, masked=False):
    sequences = torch.arange(40 * 5).view(40, 5)
    samples = [
        (
            {"input": sequence[:-1]},
            sequence[1:].masked_fill(sequence[1:] % 2 == 0, -100) if masked else sequence[1:],
        )
        for sequence in sequences
    ]
    return ParallelAwareDataloader(samples, dp_rank, dp_world_size, batch_size=2)


def test_own_loader_resumes_from_our_checkpoint_and_from_stock(tmp_path):
    plan, expected = ReadPlan(4, 4, 10), torch.arange(200).view(10, 4, 5)
    batches, state = run(job(), None, plan, 3, builder=counting_loader)
    assert same(batches, expected[:3])
    loader = counting_loader(1, 0, None, None)
    list(islice(loader, 6))
    for name, saved in ("ours", state), ("stock", loader.state_dict()):
        saved = checkpoint(tmp_path / name, saved)
        batches, _ = run(job(skip_steps=["5-6"]), None, plan, 6, step=3, saved=saved, builder=counting_loader)
        assert same(batches, expected[[3, 6, 7]])
    assert len(list(open_sequences(job(), None, plan, builder=counting_loader))) == 20


def test_own_loader_keeps_masked_labels():
    sequences = open_sequences(
        job(), None, ReadPlan(4, 2, 1), builder=lambda **given: counting_loader(**given, masked=True)
    )
    inputs, labels = next(iter(sequences))
    assert inputs["input"][0].tolist() == [0, 1, 2, 3]
    assert labels[0].tolist() == [1, -100, 3, -100]


def test_own_loader_is_refused_under_superposition():
    with pytest.raises(UsageError, match="build_dataloader_fn"):
        open_sequences(job(), None, TST, builder=counting_loader)


def test_a_missing_or_unknown_data_set_names_the_setting(stock_tokenizer, tmp_path):
    config = job(dataset_path=tmp_path)
    with pytest.raises(UsageError, match=r"training\.dataset_path"):
        open_sequences(config, stock_tokenizer, PLAIN)
    config.training.dataset = "c5"
    with pytest.raises(UsageError, match=r"training\.dataset is 'c5'.*c4_test"):
        open_sequences(config, stock_tokenizer, PLAIN)
