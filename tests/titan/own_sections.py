"""A user's config module with sections by our names, which do not derive from ours."""

from dataclasses import dataclass, field

from torchtitan_tst import plugin


@dataclass
class Mine:
    mine: int = 0


@dataclass
class JobConfig(plugin.JobConfig):
    loss: Mine = field(default_factory=Mine)
    optimizer: Mine = field(default_factory=Mine)
