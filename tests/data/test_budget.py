"""`tst tokenize --max-tokens`."""

import gzip
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest

from tests.data.support import (
    checkpoint,
    documents_in,
    folder_tokens,
    job,
    open_sequences,
    run,
    same,
    write_jsonl,
)
from torchtitan_tst.cli.tokenize import main
from torchtitan_tst.data import budget, parts
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.shards.manifest import read_manifest
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError

PLAN = ReadPlan(15, 2, 8)
LONGEST = 200  # tokens in a document


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "_MIN_PART_BYTES", 1)
    monkeypatch.setattr(parts, "_BATCH", 2000)


def interrupt_after(limit):
    def progress(done, tokens):
        if tokens > limit:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("seed", range(10))
def test_rising_budgets_take_each_document_once(
    tmp_path, documents, bpe_folder, stock_tokenizer, seed, monkeypatch
):
    rng, out, text = random.Random(seed), tmp_path / "tokens", tmp_path / "text"
    monkeypatch.setattr(budget, "_MIN_PARTS", rng.choice([2, 64]))
    monkeypatch.setattr(budget, "samples_whole_files", lambda size, limit: bool(limit) and seed % 2 == 0)
    text.mkdir()
    for number, texts in enumerate(np.split(np.array(documents), sorted(rng.choices(range(300), k=5)))):
        path = write_jsonl(text / f"{number}.jsonl", texts.tolist())
        if rng.random() < 0.3:  # so that bytes are a poor guide to tokens
            path.rename(path := f"{path}.gz").write_bytes(gzip.compress((text / path).read_bytes()))
    options, before = {"validation_fraction": rng.choice([0, 0.1]), "shard_tokens": 700}, {}
    for limit in *sorted(rng.sample(range(500, 12_000), 3)), None:
        tasks = rng.randint(1, 3)
        with suppress(KeyboardInterrupt):
            tokenize([text], bpe_folder, out, max_tokens=limit, progress=interrupt_after(900), **options)
        for task in range(tasks):
            manifests = tokenize([text], bpe_folder, out, max_tokens=limit, task=task, tasks=tasks, **options)
        assert manifests[0].tokens == len(folder_tokens(out))
        assert limit is None or 0.99 * limit - LONGEST < manifests[0].tokens <= limit
        now = {name: (out / name).read_bytes() for name in manifests[0].shards}
        assert [*now.items()][: len(before)] == [*before.items()]
        before = now
    every = folder_tokens(out) + folder_tokens(tmp_path / "tokens-val")
    assert sorted(documents_in(every, stock_tokenizer)) == sorted(documents)
    assert manifests[0].max_tokens is None


@pytest.mark.parametrize("files", [1, 4, 500])
def test_the_tokens_come_from_all_over_the_source(tmp_path, bpe_folder, stock_tokenizer, files):
    for number, numbers in enumerate(np.split(np.arange(10_000, 14_000), files)):
        write_jsonl(tmp_path / f"{number}.jsonl", map(str, numbers))
    tokenize([tmp_path], bpe_folder, tmp_path / "tokens", max_tokens=2000)
    taken = [int(text) for text in documents_in(folder_tokens(tmp_path / "tokens"), stock_tokenizer)]
    tenths = np.histogram(taken, 10, (10_000, 14_000))[0]
    assert tenths.min() > 0.6 * tenths.mean()


def test_a_large_source_is_read_no_further_than_needed(documents, bpe_folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(budget, "_SMALL_SOURCE_BYTES", 0)
    with write_jsonl(tmp_path / "a.jsonl", documents).open("a") as file:
        file.write("never reached")
    assert tokenize([tmp_path], bpe_folder, tmp_path / "tokens", max_tokens=400)[0].tokens > 400 - LONGEST
    assert "from its start" in caplog.text


def test_a_run_keeps_its_data_while_the_folder_is_extended_and_after(
    text_folder, bpe_folder, stock_tokenizer, tmp_path
):
    out = tmp_path / "tokens"
    tokenize([text_folder], bpe_folder, out, max_tokens=2000)
    config = job(train=[out])
    unbroken, _ = run(config, stock_tokenizer, PLAN, 8)
    saved = checkpoint(tmp_path / "3", run(config, stock_tokenizer, PLAN, 3)[1])
    with pytest.raises(KeyboardInterrupt):
        tokenize([text_folder], bpe_folder, out, shard_tokens=100, progress=interrupt_after(3000))
    tokenize([text_folder], bpe_folder, out, max_tokens=2000)  # as a script does before it trains
    assert same(run(config, stock_tokenizer, PLAN, 8)[0], unbroken)
    batches, state = run(config, stock_tokenizer, PLAN, 5, step=3, saved=saved)
    whole = tokenize([text_folder], bpe_folder, out)[0].tokens
    rest, _ = run(config, stock_tokenizer, PLAN, 8, step=5, saved=checkpoint(tmp_path / "5", state))
    assert same(batches + rest, unbroken[3:])
    assert f"of its {whole:,}" in open_sequences(config, stock_tokenizer, PLAN).describe()[0]


def test_the_command_says_whether_there_is_more(text_folder, bpe_folder, tmp_path, capsys):
    command = [str(text_folder), "--tokenizer", str(bpe_folder), "--out", str(tmp_path), "--max-tokens"]
    with pytest.raises(UsageError, match="No document fits"):
        main([*command, "2"])
    for count, says in (
        ("1.5K", "above 1,500"),
        ("1e3", "above 1,500"),
        ("2_000", "above 2,000"),
        ("1B", "whole input"),
    ):
        main([*command, count])
        assert says in capsys.readouterr().out
    assert read_manifest(tmp_path).documents == 300


def test_a_copy_without_its_receipts_is_not_extended(text_folder, bpe_folder, tmp_path):
    tokenize([text_folder], bpe_folder, tmp_path / "tokens", max_tokens=1000)
    copy = shutil.copytree(tmp_path / "tokens", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(UsageError, match=r"hidden folder \.tokenize"):
        tokenize([text_folder], bpe_folder, copy)
    shutil.copytree(tmp_path / "tokens" / ".tokenize", copy / ".tokenize")
    assert tokenize([text_folder], bpe_folder, copy)[0].documents == 300


def files_in(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "lost", ["tokens/part-00001-0001.bin", "tokens/part-*", "tokens-val/part-00002-*", "tokens-val"]
)
def test_a_repair_restores_an_extended_folder_exactly(text_folder, bpe_folder, tmp_path, lost):
    folders, options = (tmp_path / "tokens", tmp_path / "tokens-val"), {"validation_fraction": 0.2}
    for limit in 3000, 9000:
        tokenize([text_folder], bpe_folder, folders[0], max_tokens=limit, shard_tokens=900, **options)
    before = files_in(*folders)
    for path in tmp_path.glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for task in 0, 1:
        manifests = tokenize(
            [text_folder], bpe_folder, folders[0], max_tokens=3000, task=task, tasks=2, **options
        )
    after = files_in(*folders)
    if lost == "tokens-val":  # its order in reading is not kept anywhere else
        del before[folders[1] / "manifest.json"], after[folders[1] / "manifest.json"]
    assert after == before and manifests[0].max_tokens == 9000


def test_an_extension_touches_nothing_that_runs_or_users_have_there(text_folder, bpe_folder, tmp_path):
    out, text = tmp_path / "tokens", shutil.copytree(text_folder, tmp_path / "text")
    tokenize([text], bpe_folder, out, max_tokens=2000)
    added = shutil.copy(out / "part-00000-0000.bin", out / "part-00000-0001.bin")
    before = files_in(out)
    with pytest.raises(UsageError, match="was added"):
        tokenize([text], bpe_folder, out)
    content = (text / "train-0.jsonl").read_bytes()
    write_jsonl(text / "train-0.jsonl", ["mended"])
    with pytest.raises(UsageError, match="put it back"):
        tokenize([text], bpe_folder, out)
    assert files_in(out) == before
    (text / "train-0.jsonl").write_bytes(content)
    added.unlink()
    assert tokenize([text], bpe_folder, out)[0].documents == 300


@pytest.mark.parametrize("limit", [3000, 8000])
def test_a_budget_counts_what_an_unlimited_job_had_written(text_folder, bpe_folder, tmp_path, limit, caplog):
    tokenize([text_folder], bpe_folder, tmp_path, tasks=4)
    had = len(folder_tokens(tmp_path))
    (manifest,) = tokenize([text_folder], bpe_folder, tmp_path, max_tokens=limit)
    assert 0.99 * limit - LONGEST < manifest.tokens <= max(had, limit) == manifest.max_tokens
    assert ("They are kept" in caplog.text) == (had > limit)


def test_small_parts_are_chosen_until_they_cover_the_budget():
    sizes = [2**23] * 4000  # each of about 2M tokens
    quotas = budget.quotas(sizes, [0] * 4000, 10**9)
    assert max(quotas) <= 2**20 and 10**9 - 4000 <= sum(quotas) <= 10**9
    assert budget.quotas(sizes, [quota * (n % 3) // 2 for n, quota in enumerate(quotas)], 10**9) == quotas


def test_an_extensions_mark_outlasts_a_command_that_asks_for_less(
    text_folder, bpe_folder, stock_tokenizer, tmp_path
):
    def meanwhile(done, tokens):
        if len([*tmp_path.glob("*.bin")]) == len(first.shards):
            tokenize([text_folder], bpe_folder, tmp_path, max_tokens=2000)
        else:
            raise KeyboardInterrupt

    (first,) = tokenize([text_folder], bpe_folder, tmp_path, max_tokens=2000)
    with pytest.raises(KeyboardInterrupt):
        tokenize([text_folder], bpe_folder, tmp_path, progress=meanwhile)
    assert (
        f"of its {first.tokens:,}"
        in open_sequences(job(train=[tmp_path]), stock_tokenizer, PLAN).describe()[0]
    )
    (tmp_path / "part-00000-0000.bin").unlink()
    with pytest.raises(UsageError, match="Repeat the command that extends it"):
        tokenize([text_folder], bpe_folder, tmp_path, max_tokens=2000)
    assert tokenize([text_folder], bpe_folder, tmp_path)[0].documents == 300
