"""What a run or a tokenizing job fixes about its inputs when it begins, so that it reads the same ones to its end."""

from dataclasses import dataclass, field


@dataclass
class Pins:
    """Finding an entry's files follows the pins that are here, and adds those that are not."""

    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each hub data set, by the entry that names it."""
    shard_counts: dict[str, int] = field(default_factory=dict)
    """How many shards each tokenized folder had, by its `Manifest.identity`. It may have been extended since."""
    version_1: bool = False
    """The work began under format version 1, and keeps the tokens that it had.

    That version took in every file under a folder, and read special tokens in text as those tokens.
    """
