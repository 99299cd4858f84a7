"""What a run asks of its loader."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadPlan:
    """The number and length of the sequences that a loader must give at each step, in either phase."""

    seq_len: int
    sequences_per_step: int
    """The global batch size."""
    steps: int
    """The run's length. It is only reported: the order never depends on it."""
    switch_step: int = 0
    """Steps 1 to this one are superposition."""
    span: int = 1
    """Before the switch a sequence consumes `span * (seq_len + 1)` tokens."""
    lookahead: int = 0
    """Before the switch a sequence also carries this many following tokens, without consuming them."""

    def microbatches(self, batch_size: int, ranks: int) -> int:
        """In a step, on each of so many data-parallel ranks."""
        return self.sequences_per_step // (batch_size * ranks)

    def in_superposition(self, step: int) -> bool:
        """Whether the step with this number, counted from 1, comes before the switch."""
        return step <= self.switch_step
