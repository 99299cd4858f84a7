"""Read any stretch of the tokens of many shards, laid end to end."""

import os
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from hashlib import sha256
from itertools import accumulate

import numpy as np

from torchtitan_tst.data.retry import cause_of, retrying
from torchtitan_tst.data.shards.formats import Shard, check_size
from torchtitan_tst.data.spread import map_files
from torchtitan_tst.errors import UsageError

_OPEN_FILES = 128
_SAMPLE = 1024


class ShardSet:
    """Reads with `pread`, not a memory map: a map costs a descriptor and page tables for every shard that a
    shuffle touches, and turns a lost file into SIGBUS. Use it from one thread at a time.
    """

    def __init__(self, shards: Sequence[Shard], vocab_size: int, open_files: int = _OPEN_FILES) -> None:
        self.shards = [shard for shard in shards if shard.tokens]
        self._starts = [0, *accumulate(shard.tokens for shard in self.shards)]
        self.tokens = self._starts[-1]
        self._vocab_size = vocab_size
        self._open_files = open_files
        self._descriptors: dict[int, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)

    def read(self, start: int, out: np.ndarray) -> None:
        """Fill `out: (tokens,)`, int64, going round to the first shard after the last."""
        while len(out):
            number = bisect_right(self._starts, start) - 1
            count = min(len(out), self._starts[number + 1] - start)
            self._read_shard(number, start - self._starts[number], out[:count])
            start, out = (start + count) % self.tokens, out[count:]

    def locate(self, start: int) -> tuple[Shard, int]:
        """The shard that holds the token at this offset, and the token's place in it."""
        number = bisect_right(self._starts, start) - 1
        return self.shards[number], start - self._starts[number]

    def close(self) -> None:
        """Close the shard files that are open."""
        _close_all(self._descriptors)

    def _read_shard(self, number: int, start: int, out: np.ndarray) -> None:
        shard = self.shards[number]
        size, offset = len(out) * shard.dtype.itemsize, shard.offset + start * shard.dtype.itemsize
        try:
            content = retrying(shard.path, partial(self._read_bytes, number, size, offset))
        except OSError as error:
            raise UsageError(f"Cannot read {shard.path}: {cause_of(error)}.") from error
        if len(content) < size:
            raise UsageError(f"{shard.path} has been truncated since the run started.")
        out[:] = np.frombuffer(content, shard.dtype)
        unsigned = out.view(np.uint64)  # Negative ids become huge, so one pass finds both kinds.
        if unsigned.max() >= self._vocab_size:
            place = int(unsigned.argmax())
            raise UsageError(
                f"{shard.path} has the token id {out[place]:,} at position {start + place:,}, outside the "
                f"vocabulary of {self._vocab_size:,}. Use the tokenizer and model that it was made for "
                "(model.hf_assets_path, model.flavor), and check data.dtype if it has no header."
            )

    def _read_bytes(self, number: int, size: int, offset: int) -> bytes:
        try:
            if number not in self._descriptors:
                if len(self._descriptors) >= self._open_files:
                    os.close(self._descriptors.popitem()[1])  # Under a shuffle, any one is as good to lose.
                self._descriptors[number] = os.open(self.shards[number].path, os.O_RDONLY)
                check_size(self.shards[number], os.fstat(self._descriptors[number]).st_size)
            return os.pread(self._descriptors[number], size, offset)
        except (OSError, UsageError):
            with suppress(KeyError, OSError):  # The next attempt needs a fresh handle.
                os.close(self._descriptors.pop(number))
            raise


def sample(shard: Shard, vocab_size: int) -> np.ndarray:
    """`(3, tokens)` from the start, middle and end of a shard. Refuses an id outside the vocabulary."""
    windows = np.empty((3, min(shard.tokens, _SAMPLE)), np.int64)
    with closing(ShardSet([shard], vocab_size)) as tokens:
        for place, window in enumerate(windows):
            tokens.read((shard.tokens - len(window)) * place // 2, window)
    return windows


def fingerprint(shards: Sequence[Shard], vocab_size: int) -> str:
    """A digest of each shard's size and sample. Moving or renaming the files keeps it."""
    return fingerprint_of(shards, samples(shards, vocab_size))


def samples(shards: Sequence[Shard], vocab_size: int) -> Iterator[np.ndarray]:
    """Each shard's `sample`, in order."""
    return map_files(partial(sample, vocab_size=vocab_size), shards)


def fingerprint_of(shards: Sequence[Shard], windows: Iterator[np.ndarray]) -> str:
    """`fingerprint`, for shards whose samples are being read anyway. It is stored, so it must never change."""
    digest = sha256()
    for shard, each in zip(shards, windows, strict=True):
        digest.update(str(shard.tokens).encode() + each.astype("<u4").tobytes())
    return digest.hexdigest()[:16]


def _close_all(descriptors: dict[int, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
