"""Where each sequence starts in a source's tokens: a pure function of the seed and the sequence's number.

The epochs of a source lie end to end on one endless tape, which is cut into sequences. The sequences that lie wholly
inside an epoch are shuffled. The one that straddles its end comes last, so no token is left over.

Checkpoints store only sequence counts, so a change to anything here needs a new loader state version.
"""

from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from struct import unpack

Key = tuple[int | str, ...]

_MASK = 2**64 - 1


@lru_cache(maxsize=1024)
def _round_keys(key: Key) -> tuple[int, ...]:
    return unpack("<6Q", blake2b(repr(key).encode(), digest_size=48).digest())


def permute(index: int, size: int, key: Key) -> int:
    """Item `index` of the shuffle of `range(size)` that `key` names, in constant time and memory.

    A Feistel network permutes the next power of four, and is applied again until it lands in range.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    round_keys = _round_keys(key)
    while True:
        left, right = divmod(index, 1 << bits)
        for round_key in round_keys:
            mixed = (right + round_key) * 0x9E3779B97F4A7C15 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK
            left, right = right, left ^ mixed >> (64 - bits)
        index = left << bits | right
        if index < size:
            return index


@dataclass(frozen=True)
class SequenceOrder:
    """The shuffled order in which one source's sequences are read, before and after the switch."""

    tokens: int
    """The source's size."""
    width: int
    """The tokens in a next-token sequence."""
    span: int
    """How many next-token sequences make one superposition sequence."""
    key: Key

    def superposition_start(self, sequence: int) -> int:
        """The offset in the source's tokens at which superposition sequence number `sequence` starts."""
        return self._shuffled(sequence, self.span * self.width) % self.tokens

    def next_token_start(self, sequence: int, superposition_rows: int) -> int:
        """The start of a sequence after the switch, which came when `superposition_rows` had been read."""
        wide = self.span * self.width
        slot = superposition_rows * self.span + sequence
        epoch = superposition_rows * wide // self.tokens
        epoch_end = (epoch + 1) * self.tokens
        if self.span == 1 or superposition_rows == 0 or slot * self.width >= epoch_end:
            return self._shuffled(slot, self.width) % self.tokens
        # Finish the epoch of the switch: cut up the wide sequences it had left, and shuffle the pieces, or
        # a batch would be made of neighbours.
        pieces = (epoch_end // wide - superposition_rows) * self.span
        if sequence >= pieces:
            return slot * self.width % self.tokens
        unread, piece = divmod(permute(sequence, pieces, (*self.key, epoch, "recovery")), self.span)
        return (self._shuffled(superposition_rows + unread, wide) + piece * self.width) % self.tokens

    def _shuffled(self, slot: int, width: int) -> int:
        """The place on the tape of the sequence that is read as number `slot`."""
        epoch = slot * width // self.tokens
        first, end = -(-epoch * self.tokens // width), (epoch + 1) * self.tokens // width
        if slot < end:
            slot = first + permute(slot - first, end - first, (*self.key, epoch))
        return slot * width
