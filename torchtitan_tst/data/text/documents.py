"""Read the documents of a text file: JSON Lines, Parquet, Arrow or plain text."""

import io
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from torchtitan_tst.data.retry import cause_of
from torchtitan_tst.data.text.encoder import MAX_PIECE, WORD_END
from torchtitan_tst.data.text.text_file import PLAIN_SUFFIXES, TABLE_SUFFIXES, TextFile
from torchtitan_tst.errors import UsageError

MAX_DOCUMENT = 2**30
"""In characters."""
HOW_TO_SKIP = (
    "To leave out and count such records, add --skip-broken-records, or data.skip_broken_records in a run."
)
_ZSTD_WINDOW_LOG = 31  # of `zstd --long=31`, the largest. Only a file that uses it takes that much memory.
_TABLE_BATCH = 256

logger = logging.getLogger(__name__)


class BrokenRecord(str):
    """An empty text that stands for a record that cannot be read, so that later records keep their numbers."""

    reason: str

    @classmethod
    def because(cls, reason: str) -> "BrokenRecord":
        """`reason` says where the record is, and what is wrong with it."""
        record = cls()
        record.reason = reason
        return record


class BrokenRecords:
    """Counts the records that are left out, and logs the first few and then ever fewer."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, record: BrokenRecord) -> None:
        """Count one more."""
        self.count += 1
        if self.count <= 4 or self.count.bit_count() == 1:
            logger.warning(f"Left out a broken record, number {self.count:,} so far. {record.reason}")


def read_documents(
    file: TextFile, field: str, progress: Callable[[int], None] | None = None, *, skip_broken: bool = False
) -> Iterator[str]:
    """Every record's text, with "" for a null. `progress` is told how many of the file's bytes are done.

    A record that cannot be read raises `UsageError`, or with `skip_broken` comes as a `BrokenRecord`.
    """
    if file.codec and file.size == 0:
        raise UsageError(f"{file.path} is truncated: it has no bytes at all.")
    read = _table_documents if file.suffix in TABLE_SUFFIXES else _line_documents
    try:
        with file.open() as raw:
            for text, done in read(raw, file, field):
                if len(text) > MAX_PIECE:
                    text = _within_limits(text, file)
                if isinstance(text, BrokenRecord) and not skip_broken:
                    raise UsageError(f"{text.reason} {HOW_TO_SKIP}")
                if progress:
                    progress(done)
                yield text
    except EOFError as error:
        raise UsageError(f"{file.path} is truncated. Copy it again.") from error
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"Cannot read {file.path}: {cause_of(error)}.") from error


def batched[T](items: Iterable[T], size: Callable[[T], int], characters: int) -> Iterator[list[T]]:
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


def _line_documents(raw: BinaryIO, file: TextFile, field: str) -> Iterator[tuple[str, int]]:
    if file.codec != "zstd":
        yield from _lines(pa.CompressedInputStream(raw, file.codec) if file.codec else raw, raw, file, field)
        return
    import pyzstd  # Arrow cannot open long windows, and `zstandard` does not report a truncated file.

    try:
        window: Any = {pyzstd.DParameter.windowLogMax: _ZSTD_WINDOW_LOG}
        yield from _lines(pyzstd.ZstdFile(raw, level_or_option=window), raw, file, field)
    except pyzstd.ZstdError as error:
        raise OSError(error) from error


def _lines(stream: Any, raw: BinaryIO, file: TextFile, field: str) -> Iterator[tuple[str, int]]:
    # Bad bytes become lone surrogates, which are then reported with their line.
    lines = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
    if file.suffix in PLAIN_SUFFIXES:
        text = lines.read(MAX_DOCUMENT + 1)
        if len(text) > MAX_DOCUMENT:
            yield _too_long(file.path), raw.tell()
        else:
            broken = _bad_unicode(text, file, None)
            yield text.lstrip("\n").rstrip() if broken is None else broken, raw.tell()
        return
    for number, line in enumerate(iter(lambda: lines.readline(MAX_DOCUMENT + 1), ""), 1):
        if len(line) > MAX_DOCUMENT:
            yield _too_long(f"{file.path}, line {number}"), raw.tell()
            while line and not line.endswith("\n"):
                line = lines.readline(MAX_PIECE)
        elif not line.isspace():
            yield _json_text(line, field, file, number), raw.tell()


def _json_text(line: str, field: str, file: TextFile, number: int) -> str:
    def broken(reason: str) -> BrokenRecord:
        return BrokenRecord.because(f"{file.path}, line {number}: {reason}")

    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        if (bad := _bad_unicode(line, file, number)) is not None:
            return bad
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return broken(f"not valid JSON ({cause}). Each line must be one JSON object.")
    if not isinstance(record, dict):
        return broken(f"each line must be one JSON object, not {line[:40]!r}.")
    try:
        text = record[field] if field in record else _nested(record, field.split("."))
    except LookupError:
        return broken(_no_such_field(field, _field_names(record)))
    if text is None:
        return ""
    if not isinstance(text, str):
        inner = f" Its fields are {_field_names({field: text})}." if isinstance(text, dict) else ""
        return broken(f"{field!r} holds {type(text).__name__}, not text.{inner}")
    bad = _bad_unicode(text, file, number)
    return text if bad is None else bad


def _nested(value: Any, names: Iterable[str]) -> Any:
    """Follow keys, and numbers into lists. A null on the way gives None. Raises `LookupError`."""
    for name in names:
        if isinstance(value, dict):
            value = value[name]
        elif isinstance(value, list) and name.isdecimal():
            value = value[int(name)]
        elif value is not None:
            raise LookupError(name)
    return value


def _field_names(record: dict[str, Any], prefix: str = "", depth: int = 3) -> list[str]:
    names = []
    for name, value in record.items():
        is_nested = value and isinstance(value, dict) and depth
        names += _field_names(value, f"{prefix}{name}.", depth - 1) if is_nested else [prefix + name]
    return names


def _table_documents(raw: BinaryIO, file: TextFile, field: str) -> Iterator[tuple[str, int]]:
    if file.suffix == ".parquet":
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        name, inner = _column_of(table.schema_arrow, field, file)
        batches = table.iter_batches(_TABLE_BATCH, columns=[name], use_threads=False)
        row_bytes = file.size / max(1, table.metadata.num_rows)
    else:
        seekable = raw.read(6) == b"ARROW1"  # `datasets` writes Arrow's other layout, the stream.
        raw.seek(0)
        table = pa.ipc.open_file(raw) if seekable else pa.ipc.open_stream(raw)
        name, inner = _column_of(table.schema, field, file)
        batches = map(table.get_batch, range(table.num_record_batches)) if seekable else table
        row_bytes = None
    done, number = 0.0, 0
    for batch in batches:
        column = batch.column(name)
        each = (raw.tell() - done) / max(1, len(column)) if row_bytes is None else row_bytes
        for start in range(0, len(column), _TABLE_BATCH):
            values = column[start : start + _TABLE_BATCH]
            for value in _python_values(values):
                done, number = done + each, number + 1
                try:
                    text = _nested(value.as_py() if isinstance(value, pa.Scalar) else value, inner)
                except UnicodeDecodeError:
                    text = BrokenRecord.because(f"{file.path}, record {number}: not valid UTF-8.")
                except LookupError:
                    text = BrokenRecord.because(f"{file.path}, record {number}: there is no {field!r} in it.")
                yield "" if text is None else text, int(done)


def _python_values(values: Any) -> Iterable[Any]:
    """Python's values, or Arrow's if one of them cannot be converted."""
    try:
        return values.to_pylist()
    except UnicodeDecodeError:
        return values


def _column_of(schema: Any, field: str, file: TextFile) -> tuple[str, list[str]]:
    """The column that holds a field, and the names that lead to the text inside it."""
    name, *inner = [field] if field in schema.names else field.split(".")
    kind = pa.struct(schema)
    for step in (name, *inner):
        if pa.types.is_struct(kind) and kind.get_field_index(step) >= 0:
            kind = kind.field(step).type
        elif pa.types.is_nested(kind) and hasattr(kind, "value_type") and step.isdecimal():
            kind = kind.value_type
        else:
            raise UsageError(
                f"{file.path}: {_no_such_field(field, schema.empty_table().flatten().column_names)}"
            )
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if kind not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        raise UsageError(f"{file.path}: the column {field!r} holds {kind}, not text.")
    return name, inner


def _no_such_field(field: str, names: list[str]) -> str:
    return (
        f"there is no field {field!r}. The fields are {names}. "
        "Name the right one with --text-field, or data.text_field in a run."
    )


def _too_long(where: str) -> BrokenRecord:
    return BrokenRecord.because(f"{where}: a document is over {MAX_DOCUMENT:,} characters. Split it.")


def _within_limits(text: str, file: TextFile) -> str:
    """A long text, unless the encoder could not cut it into pieces."""
    for start in range(0, len(text) - MAX_PIECE + 1, MAX_PIECE // 16):
        if not WORD_END.search(text, start, start + MAX_PIECE):
            return BrokenRecord.because(
                f"{file.path}: the document that begins {text[:40]!r} runs for {MAX_PIECE:,} characters without the "
                "end of a word. Split it."
            )
    return text


def _bad_unicode(text: str, file: TextFile, line: int | None) -> BrokenRecord | None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.end]
        line = line or text.count("\n", 0, error.start) + 1
        return BrokenRecord.because(
            f"{file.path}, line {line}: not valid UTF-8, near {near!a}. Save it as UTF-8, with no lone surrogates."
        )
    return None
