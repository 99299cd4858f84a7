"""What a run asks of its loader."""

from dataclasses import dataclass
from functools import cached_property

from torchtitan_tst.timeline import Timeline


@dataclass(frozen=True)
class ReadPlan:
    """The number and length of the sequences that a loader must give at each step, in either phase."""

    seq_len: int
    sequences_per_step: int
    """The global batch size, until `batch_changes` says otherwise."""
    steps: int
    """The run's length. It is only reported: the order never depends on it."""
    switch_step: int = 0
    """Steps 1 to this one are superposition."""
    span: int = 1
    """Before the switch a sequence consumes `span * (seq_len + 1)` tokens."""
    lookahead: int = 0
    """Before the switch a sequence also carries this many following tokens, without consuming them."""
    batch_changes: tuple[tuple[int, int], ...] = ()
    """Pairs of a step and the global batch size from that step on."""
    decay_step: int = 1
    """The first step of the learning rate's decay, at which the mix may change."""

    @cached_property
    def batch_sizes(self) -> Timeline[int]:
        """The global batch size of each step."""
        return Timeline.of(self.sequences_per_step, self.batch_changes)

    def in_superposition(self, step: int) -> bool:
        """Whether the step with this number, counted from 1, comes before the switch."""
        return step <= self.switch_step
