"""What follows from a run's config before any weights exist, as frozen values."""

from dataclasses import dataclass

from torchtitan_tst.readable import show_count

# Nobody has reported a held-out gain from superposition in a shorter run. Our study has one at 6,000 steps.
FEWEST_TST_STEPS = 3000
B200_GIB = 178  # the memory that a plan assumes a GPU to have, unless it is told otherwise


@dataclass(frozen=True)
class Sizes:
    """A model's parameter counts, and its FLOPs for one position."""

    backbone: int
    experts: int  # of the backbone
    unused_experts: int  # by any one position
    tables: int
    flops_per_position: int  # forward and backward

    @property
    def total(self) -> int:
        """All parameters: the backbone's and the tables'."""
        return self.backbone + self.tables

    @property
    def active(self) -> int:
        """The backbone's parameters, less the experts that a position does not use. Tables are not counted."""
        return self.backbone - self.unused_experts

    def __str__(self) -> str:
        tables = f", {show_count(self.tables)} in tables" if self.tables else ""
        active = f", {show_count(self.active)} active" if self.active != self.total else ""
        return f"{show_count(self.total)} parameters{active}{tables}"
