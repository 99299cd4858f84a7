"""What follows from a run's config before any weights exist, as frozen values."""

from dataclasses import dataclass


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
        tables = f", {self.tables:,} in tables" if self.tables else ""
        return f"{self.total:,} parameters ({self.total / 1e9:.2f}B), {self.active / 1e9:.2f}B active{tables}"
