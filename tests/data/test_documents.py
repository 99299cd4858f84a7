"""Text files as people have them."""

import bz2
import gzip
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from datasets import Dataset

from torchtitan_tst.data.text import documents
from torchtitan_tst.data.text.files import find_text
from torchtitan_tst.errors import UsageError

TEXTS = ["one", "東京\u2028naïve 🙂", "two\r\nlines", "x"]
CLEAN = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
FIRST, REST = CLEAN.split(b"\n", 1)


def read(entry, field="text", **how):
    return [
        text for file in find_text(str(entry)).texts for text in documents.read_documents(file, field, **how)
    ]


def written(folder, name, content):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "clean.jsonl": CLEAN,
        "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
        "crlf.ndjson": CLEAN.replace(b"\n", b"\r\n"),
        "blank-lines.json": b"\n" + CLEAN.replace(b"\n", b"\n \n\n"),
        "no-final-newline.JSONL": CLEAN[:-1],
        "escaped.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode(),
        "bom.json.gz": gzip.compress(b"\xef\xbb\xbf" + CLEAN),
        "members.jsonl.gz": gzip.compress(FIRST + b"\n") + gzip.compress(REST),
        "frames.jsonl.zst": zstandard.compress(FIRST + b"\n") + zstandard.compress(REST),
        "dclm.jsonl.zstd": zstandard.compress(CLEAN),
        "old.jsonl.bz2": bz2.compress(CLEAN),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines(tmp_path, name, content):
    assert read(written(tmp_path, name, content)) == TEXTS


@pytest.mark.parametrize(
    "content", [b"a\n\nb\n", b"a\n\nb", b"\xef\xbb\xbfa\r\n\r\nb\r\n", b"\na\n\nb\n  \n\n"]
)
def test_a_text_file_is_one_document(tmp_path, content):
    assert read(written(tmp_path, "book.txt", content)) == ["a\n\nb"]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_parquet_and_arrow(tmp_path, kind):
    table = pa.table({"id": range(5), "body": pa.array([*TEXTS, None], kind)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(table, tmp_path / "b.arrow", chunksize=2)
    assert read(tmp_path, "body") == [*TEXTS, ""] * 2
    for name in ("a.parquet", "b.arrow"):
        with pytest.raises(UsageError, match=r"no field 'text'.*\['id', 'body'\]"):
            read(tmp_path / name)
        with pytest.raises(UsageError, match="holds int64, not text"):
            read(tmp_path / name, "id")


def test_a_folder_that_datasets_saved(tmp_path):
    Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path, num_shards=2)
    assert read(tmp_path) == TEXTS


def test_a_folder_gives_every_document_and_reports_the_rest(tmp_path):
    for name, content in {"a.jsonl": CLEAN, "b.txt": b"book", "README.md": b"about", "c.csv": b"x,y"}.items():
        written(tmp_path, name, content)
    assert read(tmp_path) == [*TEXTS, "book"]
    assert "README.md, c.csv" in find_text(str(tmp_path)).notes[0]
    assert read(written(tmp_path, "failed.jsonl", b"")) == []
    assert "1 of its files are empty" in find_text(str(tmp_path)).notes[1]
    assert read(tmp_path / "README.md") == ["about"]
    with pytest.raises(UsageError, match="has no text files"):
        read(tmp_path / "c.csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'["text"]', "each line must be one JSON object"),
        (b'{"body": "a", "url": "b"}', r"there is no field 'text'. The fields are \['body', 'url'\]"),
        (b'{"text": 4}', "'text' holds int"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": "\\ud800"}', "not valid UTF-8"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_broken_line_is_named(tmp_path, line, message):
    path = written(tmp_path, "bad.jsonl", CLEAN + b"\n" + line + b"\n" + CLEAN)
    with pytest.raises(UsageError, match=rf"bad\.jsonl, line 6: {message}.*--skip-broken-records"):
        read(path)
    texts = read(path, skip_broken=True)
    assert texts == [*TEXTS, "", *TEXTS]
    assert "line 6" in texts[4].reason


def test_a_broken_record_of_a_table_is_named_or_skipped(tmp_path):
    column = pa.array([b"one", b"caf\xe9", b"two"]).view(pa.string())
    pyarrow.parquet.write_table(pa.table({"text": column}), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="record 2: not valid UTF-8"):
        read(tmp_path)
    assert read(tmp_path, skip_broken=True) == ["one", "", "two"]


def test_a_document_that_cannot_be_cut_into_words_is_a_broken_record(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_PIECE", 64)
    texts = ["word " * 40, "a b " + "x" * 200, "end"]
    path = written(tmp_path, "a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts).encode())
    with pytest.raises(UsageError, match="without the end of a word"):
        read(path)
    assert read(path, skip_broken=True) == [texts[0], "", "end"]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
def test_nested_fields(tmp_path, suffix):
    records = [
        {"page": {"body": text, "id": 1}, "turns": [{"says": text}], "page.id": text} for text in TEXTS
    ]
    records.append({"page": None, "turns": None, "page.id": None})
    path, table = tmp_path / f"a.{suffix}", pa.Table.from_pylist(records)
    if suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        (pyarrow.parquet.write_table if suffix == "parquet" else pyarrow.feather.write_feather)(table, path)
    for field in "page.body", "turns.0.says", "page.id":
        assert read(path, field) == [*TEXTS, ""]
    with pytest.raises(UsageError, match=r"no field 'page\.text'.*'page\.body'"):
        read(path, "page.text")


def test_a_long_zstd_window(tmp_path):
    settings = zstandard.ZstdCompressionParameters(
        window_log=31, hash_log=10, chain_log=10, write_content_size=False
    )
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    content = stream.compress(CLEAN) + stream.flush()
    assert zstandard.get_frame_parameters(content).window_size == 2**31
    assert read(written(tmp_path, "a.jsonl.zst", content)) == TEXTS
    with pytest.raises(UsageError, match=r"Cannot read \S+a\.jsonl\.zst"):
        read(written(tmp_path, "a.jsonl.zst", CLEAN))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_utf_16_is_named(tmp_path, name):
    with pytest.raises(UsageError, match="line 1: not valid UTF-8"):
        read(written(tmp_path, name, CLEAN.decode().encode("utf-16")))


@pytest.mark.parametrize("kept", [0, -3])
@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("zst", zstandard.compress)])
def test_a_truncated_download_is_refused(tmp_path, suffix, compress, kept):
    with pytest.raises(UsageError, match=r"(?i)cut\.jsonl.*truncated"):
        read(written(tmp_path, f"cut.jsonl.{suffix}", compress(CLEAN * 50)[:kept]))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(documents, "MAX_DOCUMENT", 20)
    with pytest.raises(UsageError, match="over 20 characters"):
        read(written(tmp_path, name, CLEAN + b'{"text": "ok"}'))
    assert [*filter(None, read(tmp_path, skip_broken=True))] == (["ok"] if name == "a.jsonl" else [])
