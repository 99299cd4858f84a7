"""Megatron's `.bin`/`.idx` pair: bare tokens, and an index of the documents among them.

After its header, the index holds each sequence's length (int32), each one's byte offset (int64), and the
sequence numbers at which documents begin and end (int64).
"""

import os
import struct
from array import array
from pathlib import Path

import numpy as np

from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import draft_of, write_whole

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document boundaries
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats


def token_type(vocab_size: int) -> np.dtype:
    """The type in which we store a vocabulary's ids. Megatron has no uint32."""
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4")


def read_index(path: Path) -> tuple[np.dtype, int]:
    """The token type and count that an index states, from its header and last entry alone."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise UsageError(f"{path} is truncated, or is not a Megatron index.")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != 1 or code not in _DTYPES:
            raise UsageError(
                f"{path} has version {version} and type code {code}, not version 1 and integers."
            )
        if path.stat().st_size < _HEADER.size + 12 * sequences + 8 * boundaries:
            raise UsageError(f"{path} is truncated. Copy it again.")
        dtype = np.dtype(_DTYPES[code])
        if not sequences:
            return dtype, 0
        (length,) = struct.unpack("<i", os.pread(file.fileno(), 4, _HEADER.size + 4 * sequences - 4))
        (offset,) = struct.unpack("<q", os.pread(file.fileno(), 8, _HEADER.size + 12 * sequences - 8))
    return dtype, offset // dtype.itemsize + length


class ShardWriter:
    """Writes one shard. Its `.bin` file appears only when it and its index are whole."""

    def __init__(self, path: Path, vocab_size: int) -> None:
        self.path = path
        self.tokens = 0
        self.lengths = array("i")
        self._dtype = token_type(vocab_size)
        self._code = next(code for code, dtype in _DTYPES.items() if dtype == self._dtype)
        for abandoned in path.parent.glob(f".{path.name}.*"):
            abandoned.unlink(missing_ok=True)
        self._draft = draft_of(path)
        self._draft.touch()

    def add(self, documents: list[np.ndarray]) -> None:
        """Append each document's tokens to the unfinished shard, and note its length for the index."""
        if documents:
            tokens = np.concatenate(documents, dtype=self._dtype, casting="unsafe")
            with self._draft.open("r+b") as file:  # Fails if a second command has taken over the shard.
                file.seek(0, os.SEEK_END)
                file.write(tokens.data)
            self.lengths.extend(map(len, documents))
            self.tokens += len(tokens)

    def finish(self) -> None:
        """Publish the shard, unless it is empty: Megatron cannot open an empty one."""
        if not self.tokens:
            self._draft.unlink()
            return
        lengths = np.array(self.lengths, "<i4")
        offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * self._dtype.itemsize
        boundaries = np.arange(len(lengths) + 1, dtype="<i8")
        header = _HEADER.pack(_MAGIC, 1, self._code, len(lengths), len(boundaries))
        write_whole(
            self.path.with_suffix(".idx"), b"".join([header, lengths.data, offsets.data, boundaries.data])
        )
        with self._draft.open("r+b") as file:
            os.fsync(file.fileno())
        self._draft.replace(self.path)
