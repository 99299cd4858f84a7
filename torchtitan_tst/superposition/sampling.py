"""Choose the tokens of a sampled softmax: for each group of positions, its own targets and some others.

Every other token is drawn with the same chance, and its logit is raised by the log of one over that chance. The
sum of exponentials is then an unbiased estimate of the whole vocabulary's. The draw is systematic: every k-th of
the other tokens, from a random start. So it is spread over frequent and rare ids alike, and repeats none.
"""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtitan_tst.devices import to_device

MIN_OTHERS = 64  # so that each tensor-parallel rank's part of the vocabulary has some
ALIGNMENT = 64  # a sample grows to a multiple of this, at which matrix products are fast
# A smaller group spends its time on gathering the head's rows, and a larger one has too many distinct targets.
GROUP_POSITIONS = (1024, 4096)


class Sample(NamedTuple):
    """The tokens of each group. Rows are ascending, and padded at the end with the vocabulary's size."""

    ids: Tensor  # (groups, tokens), on the device
    boosts: Tensor  # (groups, tokens): what is added to each logit, which for a target is 0
    host_ids: Tensor  # the same ids on the CPU, from which sizes are read without waiting for the device
    vocab: int

    def sizes(self) -> Tensor:
        """How many tokens each group has."""
        return (self.host_ids < self.vocab).sum(1)


def group_sequences(sequences: int, seq_len: int, bag: int, vocab: int) -> int:
    """How many of a microbatch's sequences share a draw. They have about a quarter as many targets as `vocab`."""
    fewest, most = GROUP_POSITIONS
    wanted = max(1, min(max(vocab // (4 * bag), fewest), most) // seq_len)
    return math.gcd(sequences, 2 ** int(math.log2(wanted)))


def draw_sample(
    targets: Tensor, vocab: int, others: int, seed: int | Sequence[int], device: torch.device | str = "cpu"
) -> Sample:
    """Draw `others` tokens, or up to 63 more, for each group of `targets: (sequences, positions, bag)`.

    `targets` are on the CPU, and `seed` should change at every step. A group's draw follows from the seed and its
    own targets, so it is the same on whichever rank and in whichever microbatch the group is trained.
    """
    if others < MIN_OTHERS:
        raise ValueError(f"others must be at least {MIN_OTHERS}, not {others}")
    if targets.ndim != 3:
        raise ValueError(f"expected targets (sequences, positions, bag), but got {tuple(targets.shape)}")
    seeds = [int(number) % 2**64 for number in (seed if isinstance(seed, Sequence) else [seed])]
    groups = len(targets) // group_sequences(*targets.shape, vocab)  # type: ignore[call-arg]
    drawn = [_draw(group, vocab, others, seeds) for group in targets.long().reshape(groups, -1).numpy()]
    longest = max(len(ids) for ids, _ in drawn)
    padded_ids, padded_boosts = np.full((groups, longest), vocab), np.zeros((groups, longest), np.float32)
    for group, (ids, boosts) in enumerate(drawn):
        padded_ids[group, : len(ids)], padded_boosts[group, : len(ids)] = ids, boosts
    device = torch.device(device)
    return Sample(
        to_device(padded_ids, device), to_device(padded_boosts, device), torch.from_numpy(padded_ids), vocab
    )


def _draw(targets: np.ndarray, vocab: int, others: int, seed: list[int]) -> tuple[np.ndarray, np.ndarray]:
    is_target = np.zeros(vocab, bool)
    is_target[targets[(targets >= 0) & (targets < vocab)]] = (
        True  # the loss refuses ids outside the vocabulary
    )
    rest = np.flatnonzero(~is_target)
    count = min(len(rest), others + -(vocab - len(rest) + others) % ALIGNMENT)
    chosen, boost = is_target.copy(), 0.0
    if count:
        start = np.random.default_rng([*seed, zlib.crc32(targets.tobytes())]).integers(len(rest))
        chosen[rest[(start + np.arange(count) * len(rest)) // count]] = True
        boost = math.log(len(rest) / count)
    ids = np.flatnonzero(chosen)
    return ids, np.where(is_target[ids], 0, boost)
