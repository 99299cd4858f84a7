"""`tst tokenize`."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from tests.data.support import folder_tokens, job, open_sequences, stock_tokens, write_jsonl
from torchtitan_tst.cli.tokenize import main
from torchtitan_tst.data import parts
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.shards.formats import open_shard
from torchtitan_tst.data.shards.manifest import read_manifest
from torchtitan_tst.data.text.encoder import BatchEncoder
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError

PLAN = ReadPlan(15, 2, 1)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "_MIN_PART_BYTES", 1)
    monkeypatch.setattr(parts, "_BATCH", 2000)
    for name in ("ID", "MIN", "MAX", "COUNT"):
        monkeypatch.delenv(f"SLURM_ARRAY_TASK_{name}", raising=False)


@pytest.fixture
def expected(documents, stock_tokenizer):
    return stock_tokens(stock_tokenizer, documents)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "tokens"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_shards_hold_torchtitans_tokens_and_the_manifest_says_so(text_folder, bpe_folder, out, expected):
    shown = []
    tokenize([text_folder], bpe_folder, out, shard_tokens=1000, progress=lambda *now: shown.append(now))
    assert folder_tokens(out) == expected
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["version"], manifest["tokens"], manifest["documents"]) == (2, len(expected), 300)
    assert (manifest["tokenizer"]["prefix"], manifest["tokenizer"]["suffix"]) == ([0], [1])
    assert manifest["shards"] == {path.name: path.stat().st_size // 2 for path in out.glob("*.bin")}
    assert len(manifest["shards"]) > 8
    assert contents(out / "tokenizer") == contents(bpe_folder)
    assert shown == sorted(shown)
    assert shown[-1] == (1, len(expected))


def test_a_version_1_manifest_opens_and_still_matches_its_tokenizer(tmp_path):
    (tmp_path / "manifest.json").write_text(
        '{"format": "torchtitan-tst tokens", "version": 1, "tokenizer": {"fingerprint": "cdf7b454e1a99cfb"},'
        '"job": "0", "tokens": 3, "documents": 1, "empty_documents": 0, "shards": {"a.bin": 3}}'
    )
    encoder = BatchEncoder.wrap(Tokenizer(models.BPE({"<s>": 0, "e": 1, " ": 2}, [])), 0, None)
    manifest = read_manifest(tmp_path)
    assert (manifest.tokenizer["fingerprint"], manifest.shards) == (encoder.fingerprint, {"a.bin": 3})


def test_empty_texts_are_counted_and_reported(tmp_path, bpe_folder, stock_tokenizer, out, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", ["e", "", None, " ", None])
    main([str(path), "--tokenizer", str(bpe_folder), "--out", str(out)])
    assert folder_tokens(out) == stock_tokens(stock_tokenizer, ["e", " "])
    assert "3 empty or null texts" in capsys.readouterr().out
    with pytest.raises(UsageError, match="no text"):
        tokenize([write_jsonl(path, [None])], bpe_folder, tmp_path / "nothing")


def test_held_out_documents_and_their_copies_are_never_trained_on(
    tmp_path, documents, bpe_folder, stock_tokenizer, out
):
    tokenize([write_jsonl(tmp_path / "a.jsonl", documents * 2)], bpe_folder, out, validation_fraction=0.2)
    train, held_out = (
        stock_tokenizer.decode(folder_tokens(folder), skip_special_tokens=False)[3:-4].split("</s><s>")
        for folder in (out, tmp_path / "tokens-val")
    )
    assert sorted(train + held_out) == sorted(documents * 2)
    assert not set(train) & set(held_out)
    assert 80 < len(held_out) < 160


def test_a_slurm_array_gives_the_same_files(
    text_folder, bpe_folder, stock_tokenizer, out, tmp_path, monkeypatch
):
    tokenize([text_folder], bpe_folder, tmp_path / "alone")
    for task in (3, 1, 2):
        for name, value in {"ID": task, "MIN": 1, "MAX": 3, "COUNT": 3}.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        main([str(text_folder), "--tokenizer", str(bpe_folder), "--out", str(out)])
        for entry in (out, out / "*.bin"):
            with nullcontext() if task == 2 else pytest.raises(UsageError, match="has not finished"):
                open_sequences(job(train=[entry]), stock_tokenizer, PLAN)
    assert contents(out) == contents(tmp_path / "alone")


def test_it_continues_from_any_interruption_without_redoing_shards(text_folder, bpe_folder, out, tmp_path):
    options = {"shard_tokens": 1000, "validation_fraction": 0.1}
    tokenize([text_folder], bpe_folder, tmp_path / "whole", **options)

    def interrupt(done, tokens):
        if tokens > 2500:
            raise KeyboardInterrupt

    written, attempts = {}, 0
    while not (out / "manifest.json").exists():
        attempts += 1
        try:
            tokenize([text_folder], bpe_folder, out, progress=interrupt, **options)
        except KeyboardInterrupt:
            for path in out.glob("*.bin"):
                assert written.setdefault(path, path.stat().st_mtime_ns) == path.stat().st_mtime_ns
    assert attempts > 4
    assert contents(out) == contents(tmp_path / "whole")
    assert contents(tmp_path / "tokens-val") == contents(tmp_path / "whole-val")


def test_a_killed_command_leaves_only_whole_shards(tmp_path, documents, bpe_folder, out, expected):
    path = write_jsonl(tmp_path / "a.jsonl", documents * 120)
    arguments = [str(path), "--tokenizer", str(bpe_folder), "--out", str(out), "--shard-tokens", "1"]
    command = [sys.executable, "-m", "torchtitan_tst", "tokenize", *arguments]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not list(out.glob("*.bin")):
            time.sleep(0.002)
        process.kill()
    assert all(open_shard(shard, None).tokens for shard in out.glob("*.bin"))
    assert read_manifest(out) is None
    subprocess.run(command, check=True)
    assert folder_tokens(out) == expected * 120
    assert {path.suffix for path in out.iterdir() if path.is_file()} == {".bin", ".idx", ".json"}


def test_several_processes_report_a_broken_line_and_continue_once_it_is_mended(
    text_folder, bpe_folder, out, tmp_path, expected
):
    folder = shutil.copytree(text_folder, tmp_path / "text")
    with (folder / "train-2.jsonl").open("a") as file:
        file.write("{oops\n")
    with pytest.raises(UsageError, match=r"train-2\.jsonl, line 76"):
        tokenize([folder], bpe_folder, out, processes=2)
    shutil.copy(text_folder / "train-2.jsonl", folder)
    shown = []
    tokenize([folder], bpe_folder, out, processes=2, progress=lambda done, tokens: shown.append(done))
    assert folder_tokens(out) == expected
    assert shown[-1] == 1


def test_a_file_that_changes_midway_is_redone(
    text_folder, bpe_folder, stock_tokenizer, documents, out, tmp_path
):
    folder = shutil.copytree(text_folder, tmp_path / "text")
    assert tokenize([folder], bpe_folder, out, shard_tokens=500, task=0, tasks=2) == []
    write_jsonl(folder / "train-0.jsonl", ["new"])
    tokenize([folder], bpe_folder, out, shard_tokens=500)
    assert folder_tokens(out) == stock_tokens(stock_tokenizer, ["new", *documents[75:]])


@pytest.mark.parametrize("tasks", [1, 2], ids=["finished", "unfinished"])
def test_other_tokens_are_never_overwritten(text_folder, bpe_folder, other_bpe_folder, out, tasks):
    first = tokenize([text_folder], bpe_folder, out, tasks=tasks)
    before = contents(out)
    assert tokenize([text_folder], bpe_folder, out, tasks=tasks) == first
    for inputs, tokenizer in (text_folder, other_bpe_folder), (text_folder / "train-1.jsonl", bpe_folder):
        with pytest.raises(UsageError, match="another folder"):
            tokenize([inputs], tokenizer, out)
    assert contents(out) == before


def test_a_folder_of_foreign_shards_is_not_written_to(text_folder, bpe_folder, tmp_path):
    np.save(tmp_path / "mine.npy", np.arange(4))
    with pytest.raises(UsageError, match="already holds token files"):
        tokenize([text_folder], bpe_folder, tmp_path)


def test_a_wrong_field_can_be_put_right_with_the_output_inside_the_input(tmp_path, bpe_folder, out):
    (tmp_path / "a.jsonl").write_text('{"body": "tea"}')
    with pytest.raises(UsageError, match=r"\['body'\].*--text-field"):
        tokenize([tmp_path], bpe_folder, out)
    for _ in range(2):
        assert tokenize([tmp_path], bpe_folder, out, text_field="body")[0].documents == 1


def test_training_refuses_a_damaged_folder_or_another_tokenizer(
    text_folder, bpe_folder, other_bpe_folder, stock_tokenizer, out
):
    def refused(message, tokenizer=stock_tokenizer):
        with pytest.raises(UsageError, match=message):
            open_sequences(job(train=[out]), tokenizer, PLAN)

    tokenize([text_folder], bpe_folder, out)
    refused("made with another tokenizer", type(stock_tokenizer)(str(other_bpe_folder)))
    for suffix in (".bin", ".idx"):
        shutil.copy(out / f"part-00000-0000{suffix}", out / f"part-00003-0000{suffix}")
    refused("part-00003-0000.bin is truncated")
    (out / "part-00002-0000.bin").unlink()
    refused(r"lost 1 of its shards, such as part-00002-0000\.bin")
    manifest = out / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    refused("newer torchtitan-tst")
    manifest.write_text(manifest.read_text()[:50])
    refused("damaged")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--validation-fraction", "1"], "less than 1"),
        (["--validation-out", "x"], "needs --validation-fraction"),
        (["--task", "2", "--tasks", "2"], "count from 0"),
        (["--tasks", "2"], "needs --task"),
        (["--shard-tokens", "0"], "at least 1"),
        (["--max-tokens", "0"], "at least 1"),
    ],
)
def test_bad_flags_write_nothing(text_folder, bpe_folder, out, flags, message):
    with pytest.raises(UsageError, match=message):
        main([str(text_folder), "--tokenizer", str(bpe_folder), "--out", str(out), *flags])
    assert not out.exists()


def test_broken_records_are_counted_once_and_the_switch_may_come_late(
    text_folder, bpe_folder, out, tmp_path, expected, capsys
):
    folder = shutil.copytree(text_folder, tmp_path / "text")
    lines = (folder / "train-2.jsonl").read_text().split("\n")
    lines[60:60] = ['{"text": "\\ud800"}', "{oops"]
    (folder / "train-2.jsonl").write_text("\n".join(lines))
    command = [str(folder), "--tokenizer", str(bpe_folder), "--out", str(out), "--shard-tokens", "500"]
    with pytest.raises(UsageError, match=r"line 61: not valid UTF-8.*--skip-broken-records"):
        main(command)
    main([*command, "--skip-broken-records"])
    assert folder_tokens(out) == expected
    assert "Left out 2 broken records" in capsys.readouterr().out
    assert read_manifest(out).empty_documents == 0


@pytest.mark.parametrize("tasks", [1, 2], ids=["finished", "unfinished"])
def test_copied_or_touched_input_is_the_same_input(text_folder, bpe_folder, out, tmp_path, expected, tasks):
    tokenize([text_folder], bpe_folder, out, tasks=tasks)
    written = {path: path.stat().st_mtime_ns for path in out.glob("*.bin")}
    copy = shutil.copytree(text_folder, tmp_path / "copy", copy_function=shutil.copyfile)
    for _ in range(2):
        assert tokenize([copy], bpe_folder, out)[0].tokens == len(expected)
        (copy / "train-0.jsonl").touch()
    assert folder_tokens(out) == expected
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_an_edit_that_keeps_the_size_is_noticed_wherever_it_is(documents, bpe_folder, out, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", documents * 3)
    tokenize([path], bpe_folder, out)
    content = path.read_bytes()
    place = content.index(b" e", len(content) // 4)
    path.write_bytes(content[:place] + b" x" + content[place + 2 :])
    with pytest.raises(UsageError, match="other input"):
        tokenize([path], bpe_folder, out)


@pytest.mark.parametrize("tasks", [1, 2], ids=["finished", "unfinished"])
@pytest.mark.parametrize(
    "lost", ["tokens/part-00000-0001.bin", "tokens/part-00002-0000.idx", "tokens-val/*", "tokens"]
)
def test_deleted_shards_are_made_again(text_folder, bpe_folder, out, tmp_path, tasks, lost):
    options = {"shard_tokens": 1000, "validation_fraction": 0.2}
    tokenize([text_folder], bpe_folder, tmp_path / "whole", **options)
    tokenize([text_folder], bpe_folder, out, tasks=tasks, **options)
    for path in tmp_path.glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if lost == "tokens" and tasks == 1:
        with pytest.raises(UsageError, match=r"held-out side of another folder.*Delete it too"):
            tokenize([text_folder], bpe_folder, out, **options)
        shutil.rmtree(tmp_path / "tokens-val")
    tokenize([text_folder], bpe_folder, out, **options)
    assert contents(out) == contents(tmp_path / "whole")
    assert contents(tmp_path / "tokens-val") == contents(tmp_path / "whole-val")


def test_a_job_that_version_1_began_keeps_its_files_and_tokens(tmp_path, bpe_folder, stock_tokenizer, out):
    texts = {"a-test": "a <s>1</s>", "b-train": "b <s>2</s>"}
    (tmp_path / "text").mkdir()
    paths = [str(write_jsonl(tmp_path / "text" / f"{name}.jsonl", [text])) for name, text in texts.items()]
    tokenize(paths, bpe_folder, out, parse_special_tokens=True, tasks=2)
    # Reduce what it left to what version 1 wrote.
    kept = {
        "job.json": ["list of input files", "--tokenizer", "--text-field", "--validation-fraction"],
        "part-00000.json": ["inputs", "records", "empty", "rounds", "shards", "finished"],
    }
    for name, keys in kept.items():
        saved = json.loads((out / ".tokenize" / name).read_text())
        version = {"version": 1} if name == "job.json" else {}
        saved["records"] = 2
        (out / ".tokenize" / name).write_text(json.dumps({**version, **{key: saved[key] for key in keys}}))
    first = (out / "part-00000-0000.bin").stat().st_mtime_ns
    for _ in range(2):
        tokenize([tmp_path / "text"], bpe_folder, out)
        assert folder_tokens(out) == stock_tokens(stock_tokenizer, texts.values())
    assert (out / "part-00000-0000.bin").stat().st_mtime_ns == first
