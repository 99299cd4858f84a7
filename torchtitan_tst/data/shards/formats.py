"""Find where the tokens lie in a file that this or another tool wrote."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from torchtitan_tst.data.retry import retrying
from torchtitan_tst.data.shards.megatron import read_index
from torchtitan_tst.errors import UsageError

SUFFIXES = (".bin", ".ds", ".npy")

# llm.c and modded-nanogpt begin with 256 int32: magic, version, token count, zeros.
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_HEADER = 1024


@dataclass(frozen=True, slots=True)
class Shard:
    """`tokens` ids of one type, which fill a file from byte `offset` to its end."""

    path: Path
    dtype: np.dtype
    tokens: int
    offset: int = 0


def open_shard(path: Path, dtype: str | None) -> Shard:
    """`dtype` is used only if the file does not state its own."""

    def read() -> Shard:
        size = path.stat().st_size
        shard = _self_described(path, size) or _headerless(path, size, dtype)
        check_size(shard, size)
        return shard

    try:
        return retrying(path, read)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def check_size(shard: Shard, size: int) -> None:
    """Refuse a file of `size` bytes that cannot be this shard."""
    expected = shard.offset + shard.tokens * shard.dtype.itemsize
    if size != expected:
        problem = "is truncated" if size < expected else "is longer than its header, index or manifest says"
        raise UsageError(
            f"{shard.path} {problem}: it has {size:,} bytes, and {shard.tokens:,} {shard.dtype.name} tokens take "
            f"{expected:,}. Copy or tokenize it again."
        )


def _self_described(path: Path, size: int) -> Shard | None:
    if path.suffix == ".ds":
        return _datatrove(path, size)
    if (index := path.with_suffix(".idx")).exists():
        return Shard(path, *read_index(index))
    with path.open("rb") as file:
        head = file.read(12)
    if head.startswith(npy.MAGIC_PREFIX):
        return _numpy(path)
    magic, version, tokens = struct.unpack("<3i", head.ljust(12, b"\0"))
    if (magic, version) in _LLMC_DTYPES:
        return Shard(path, np.dtype(_LLMC_DTYPES[magic, version]), tokens, _LLMC_HEADER)
    if any(magic == known for known, _ in _LLMC_DTYPES):
        raise UsageError(f"{path} has an llm.c header of version {version}, whose token width is not known.")
    return None


def _numpy(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise UsageError(f"{path} is truncated, or is not an array of numbers: {error}") from error
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UsageError(
            f"{path} must hold integers in C order. It holds {array.dtype}, shape {array.shape}."
        )
    return Shard(path, array.dtype, array.size, array.offset)


def _datatrove(path: Path, size: int) -> Shard | None:
    """`.metadata` holds `TOKENIZER|WIDTH` and the count; `.index` holds each document's end as a uint64."""
    metadata, index = Path(f"{path}.metadata"), Path(f"{path}.index")
    if metadata.exists():
        try:
            tokenizer, count = metadata.read_text(encoding="utf-8").splitlines()[:2]
            if "|" in tokenizer:  # Early releases did not record the width.
                return Shard(path, np.dtype(f"<u{int(tokenizer.rpartition('|')[2])}"), int(count))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{metadata} is not datatrove's metadata: {error}") from error
    if index.exists() and index.stat().st_size >= 8:
        tokens = int(np.fromfile(index, "<u8", offset=index.stat().st_size - 8)[0])
        if size not in (2 * tokens, 4 * tokens):
            raise UsageError(f"{path} or its index is truncated: {size:,} bytes cannot be {tokens:,} tokens.")
        return Shard(path, np.dtype("<u2" if size == 2 * tokens else "<u4"), tokens)
    return None


def _headerless(path: Path, size: int, dtype: str | None) -> Shard:
    if dtype is None:
        raise UsageError(
            f"{path} has no header or index that gives its token width. If its index was left behind, copy "
            'that too. Otherwise set data.dtype: nanoGPT writes "uint16", and OLMo "uint16" or "uint32".'
        )
    return Shard(path, np.dtype(dtype), math.ceil(size / np.dtype(dtype).itemsize))
