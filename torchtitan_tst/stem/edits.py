"""Knowledge editing: which of a target's rows a source entity's positions read."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Scheme = Literal["average", "pad-left", "pad-right", "copy", "subset"]


def replacement(target: Tensor, length: int, scheme: Scheme, keep: Sequence[int] = ()) -> Tensor:
    """`(length, ffn)` for a source of `length` tokens, from the target's rows, `(tokens, ffn)`.

    Padding is a row of zeros. A target that is too long to pad or copy loses the end that would be padded.
    """
    if keep:
        target = target[list(keep)]
    count, places = len(target), torch.arange(length, device=target.device)
    if count == length:
        return target
    if scheme == "average":
        return target.float().mean(0).to(target.dtype).expand(length, -1)
    if scheme == "copy":
        return target[places % count]
    if scheme == "subset":  # evenly spaced, and ending on the last
        return target[((places + 1) * count - 1) // length]
    missing = length - count
    return torch.nn.functional.pad(target, (0, 0, missing, 0) if scheme == "pad-left" else (0, 0, 0, missing))


def occurrences(ids: Tensor, entity: Sequence[int]) -> list[list[int]]:
    """The text and position at which each run of the entity's tokens starts, in `ids: (batch, positions)`."""
    if ids.shape[1] < len(entity):
        return []
    return (ids.unfold(1, len(entity), 1) == ids.new_tensor(entity)).all(-1).nonzero().tolist()
