"""Read the documents of a text file: JSON Lines, Parquet, Arrow or plain text, local or on the hub."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import IO, Any, TypeVar

import pyarrow as pa

from torchtitan_tst.errors import UsageError

MAX_DOCUMENT = 2**30
"""In characters."""

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".parquet", ".arrow")
PLAIN_SUFFIXES = (".txt", ".text", ".md", ".rst")

T = TypeVar("T")


@dataclass(frozen=True)
class TextFile:
    """A file of documents, on disk or on the Hugging Face hub."""

    path: str
    """A local path, or an `hf://` address."""
    size: int | None = None
    """In bytes. None for a file on the hub."""

    @property
    def codec(self) -> str | None:
        """The compression that the file's last suffix names, or None if it names none."""
        return _CODECS.get(PurePath(self.path).suffix.lower())

    @property
    def suffix(self) -> str:
        """The one that gives the format, under any for compression."""
        path = PurePath(self.path.lower())
        return (path.with_suffix("") if self.codec else path).suffix

    def open(self) -> IO[bytes]:
        """Open the file's raw bytes, without decompressing them."""
        if self.size is not None:
            return open(self.path, "rb")
        from huggingface_hub import HfFileSystem

        return HfFileSystem().open(self.path, "rb")


def read_documents(
    file: TextFile, field: str, progress: Callable[[int], None] | None = None
) -> Iterator[str]:
    """Every document's text, with "" for a null. `progress` is told how many of the file's bytes are done."""
    if file.codec and file.size == 0:
        raise UsageError(f"{file.path} is truncated: it has no bytes at all.")
    try:
        with file.open() as raw:
            if file.suffix in TABLE_SUFFIXES:
                texts = _table_documents(raw, file, field)
            else:
                texts = _line_documents(raw, file, field)
            for text, done in texts:
                if progress:
                    progress(done)
                yield text
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read {file.path}: {error}") from error


def batched(items: Iterable[T], size: Callable[[T], int], characters: int) -> Iterator[list[T]]:
    """Lists of about so many characters. A document counts 64 more, for what holding it costs."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item) + 64
        if total >= characters:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _line_documents(raw: IO[bytes], file: TextFile, field: str) -> Iterator[tuple[str, int]]:
    # Unlike `zstandard`, Arrow's decompressor reports a truncated file.
    stream = pa.CompressedInputStream(raw, file.codec) if file.codec else raw
    # Bad bytes become lone surrogates, which are then reported with their line.
    lines = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
    if file.suffix in PLAIN_SUFFIXES:
        text = _bounded(lines.read(MAX_DOCUMENT + 1), file, 1)
        _check_unicode(text, file, None)
        yield text.lstrip("\n").rstrip(), raw.tell()
        return
    for number, line in enumerate(iter(lambda: lines.readline(MAX_DOCUMENT + 1), ""), 1):
        if not line.isspace():
            yield _json_text(_bounded(line, file, number), field, file, number), raw.tell()


def _json_text(line: str, field: str, file: TextFile, number: int) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        _check_unicode(line, file, number)
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UsageError(
            f"{file.path}, line {number}: not valid JSON ({cause}). Each line must be one JSON object."
        ) from error
    if not isinstance(record, dict):
        raise UsageError(f"{file.path}, line {number}: each line must be one JSON object, not {line[:40]!r}.")
    if field not in record:
        raise _missing_field(f"{file.path}, line {number}", field, record)
    text = record[field]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise UsageError(f"{file.path}, line {number}: {field!r} holds {type(text).__name__}, not text.")
    _check_unicode(text, file, number)
    return text


def _table_documents(raw: IO[bytes], file: TextFile, field: str) -> Iterator[tuple[str, int]]:
    def check(schema: Any) -> None:
        if field not in schema.names:
            raise _missing_field(file.path, field, schema.names)

    if file.suffix == ".parquet":
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        check(table.schema_arrow)
        batches = table.iter_batches(256, columns=[field], use_threads=False)
        row_bytes = (file.size or 0) / max(1, table.metadata.num_rows)
    else:
        seekable = raw.read(6) == b"ARROW1"  # `datasets` writes Arrow's other layout, the stream.
        raw.seek(0)
        table = pa.ipc.open_file(raw) if seekable else pa.ipc.open_stream(raw)
        check(table.schema)
        batches = map(table.get_batch, range(table.num_record_batches)) if seekable else table
        row_bytes = None
    done = 0.0
    for batch in batches:
        column = batch.column(field)
        each = (raw.tell() - done) / max(1, len(column)) if row_bytes is None else row_bytes
        for start in range(0, len(column), 256):
            for text in column[start : start + 256].to_pylist():
                if text is not None and not isinstance(text, str):
                    raise UsageError(f"{file.path}: the column {field!r} holds {column.type}, not text.")
                done += each
                yield text or "", int(done)


def _missing_field(where: str, field: str, names: Iterable[str]) -> UsageError:
    return UsageError(
        f"{where}: there is no field {field!r}. The fields are {list(names)}. "
        "Name the right one with --text-field, or data.text_field in a run."
    )


def _bounded(text: str, file: TextFile, line: int) -> str:
    if len(text) > MAX_DOCUMENT:
        raise UsageError(
            f"{file.path}, line {line}: a document is over {MAX_DOCUMENT:,} characters. Split it."
        )
    return text


def _check_unicode(text: str, file: TextFile, line: int | None) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.end]
        line = line or text.count("\n", 0, error.start) + 1
        raise UsageError(
            f"{file.path}, line {line}: not valid UTF-8, near {near!a}. "
            "Save it as UTF-8, with no lone surrogates."
        ) from None
