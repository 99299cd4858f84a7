"""The `[loss]` section."""

import math
from dataclasses import dataclass

from torchtitan_tst.errors import UsageError
from torchtitan_tst.superposition.sampling import MIN_OTHERS


@dataclass
class Loss:
    """Changes to the training loss. Validation always uses the plain cross-entropy over the whole vocabulary."""

    z_loss: float = 0.0
    """Adds this times the square of each position's logsumexp, which keeps logits from drifting. Usually 1e-4."""

    sampled_tokens: int = 0
    """Take the softmax over the targets and this many other tokens, drawn at random. 0: the whole vocabulary."""

    whole_vocab_ratio: float = 0.1
    """Share of training.steps, at the end of a run with sampled_tokens, that uses the whole vocabulary."""


# Functions and not methods, since a config module's own [loss] need not derive from ours.
def last_sampled_step(loss: Loss, total_steps: int) -> int:
    """The last step with a sampled softmax, or 0 if there is none."""
    return (
        total_steps - math.ceil(round(loss.whole_vocab_ratio * total_steps, 6)) if loss.sampled_tokens else 0
    )


def check_loss(loss: Loss, vocab: int) -> None:
    """Refuse settings that are out of range."""
    if not 0 <= loss.z_loss < math.inf:
        raise UsageError(f"loss.z_loss = {loss.z_loss} must be 0 or more. The usual value is 1e-4.")
    if loss.sampled_tokens and not MIN_OTHERS <= loss.sampled_tokens < vocab:
        raise UsageError(
            f"loss.sampled_tokens = {loss.sampled_tokens} must be at least {MIN_OTHERS}, and below the model's "
            f"vocabulary of {vocab:,}. Set it to 0 for the whole vocabulary."
        )
    if not 0 <= loss.whole_vocab_ratio <= 1:
        raise UsageError(f"loss.whole_vocab_ratio = {loss.whole_vocab_ratio} must be from 0 to 1.")
