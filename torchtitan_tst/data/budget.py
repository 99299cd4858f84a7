"""`--max-tokens`: how many tokens each part of the input gives, and which of its documents give them."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

_MIN_PARTS, _USUAL_QUOTA = 64, 2**22
"""A small budget goes to fewer parts, since opening a file for a few documents costs more than tokenizing them."""
_MOST_BYTES_PER_TOKEN = 8  # prose has about 4
_SMALL_SOURCE_BYTES, _BYTES_PER_TOKEN_WRITTEN = 2**31, 50
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its fractional part, times 2**64
TOLERANCE = 0.01
"""A folder may fall short of its budget by this share, since documents are never cut."""


def place_of(number: int) -> float:
    """A value in [0, 1). The numbers whose values lie in any one interval are spread evenly among all numbers."""
    return (number * _GOLDEN_RATIO % 2**64 >> 11) / 2**53


def chosen_parts(sizes: Mapping[int, int], max_tokens: int) -> list[int]:
    """The numbers of the parts that share a budget, given their bytes. A larger budget has these and perhaps more."""
    order = sorted(sizes, key=place_of)
    can_give = accumulate(min(_USUAL_QUOTA, sizes[number] // _MOST_BYTES_PER_TOKEN) for number in order)
    return order[: max(_MIN_PARTS, bisect_right([*can_give], max_tokens) + 1)]


def quotas(sizes: Sequence[int], written: Sequence[int], max_tokens: int) -> list[int]:
    """Each part's tokens: in proportion to its bytes, but no fewer than it has `written`.

    Work under these quotas does not change them, so tasks that start at different times agree.
    """
    chosen = set(chosen_parts(dict(enumerate(sizes)), max_tokens))
    weights = [size if number in chosen else 0 for number, size in enumerate(sizes)]
    whole = max(1, sum(weights))

    def shares(total: int) -> list[int]:
        return [max(had, total * weight // whole) for had, weight in zip(written, weights, strict=True)]

    fits = bisect_right(range(max_tokens + 1), max_tokens, key=lambda total: sum(shares(total)))
    return shares(max(0, fits - 1))


def samples_whole_files(source_bytes: int, max_tokens: int | None) -> bool:
    """Whether to take documents from all through each file, and not from its start.

    That reads every byte two or three times, so it is done where reading costs little beside tokenizing.
    """
    return max_tokens is not None and source_bytes <= max(
        _SMALL_SOURCE_BYTES, _BYTES_PER_TOKEN_WRITTEN * max_tokens
    )


def next_pass(taken: float, tokens: int, quota: int, size: int) -> float:
    """The share of a part's documents to have taken after one more pass. The share `taken` has given `tokens`."""
    if not taken:
        return min(1.0, quota / (2 * size))  # too few even for compressed text, to learn what a share gives
    return min(1.0, taken * (1.02 * quota / tokens if tokens else 8))
