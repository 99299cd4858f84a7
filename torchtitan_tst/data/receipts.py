"""What `tst tokenize` remembers of each part of its input, so that it can go on, extend or repair its work."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torchtitan_tst.data.shards.manifest import PROGRESS
from torchtitan_tst.files import write_json


@dataclass
class Receipt:
    """What a part has finished. It is rewritten after each shard.

    A part is read in one pass, or under `--max-tokens` in several. Each pass takes the records whose
    `budget.place_of` is below its bound, and not below that of the pass before.
    """

    inputs: str
    """A digest of the files' paths, sizes and times, which spares reading them while it stays the same."""
    content: str | None = None
    """A digest of the files' bytes, or if `sampled` of some of them. Version 1 has none."""
    sampled: bool = False
    bounds: list[float] = field(default_factory=lambda: [1.0])
    """One for each pass that has begun."""
    records: int | None = 0
    """Passed so far in the last pass, taken or not. None between passes."""
    empty: int = 0
    broken: int = 0
    rounds: int = 0
    shards: list[dict[str, Any]] = field(default_factory=list)
    """Each one's `folder` (an index into the job's), `name`, `tokens` and `documents`."""
    full_at: int = 0
    """The last quota into which the next document did not fit."""
    finished: bool = False
    """Every record has been taken."""

    @classmethod
    def read(cls, out: Path, number: int) -> "Receipt | None":
        """The receipt of a part as it was last written, if it has been."""
        path = receipt_path(out, number)
        return cls(**json.loads(path.read_bytes())) if path.exists() else None

    def write(self, out: Path, number: int) -> None:
        """Replace the receipt of a part."""
        write_json(receipt_path(out, number), asdict(self))

    @property
    def tokens(self) -> int:
        """Those for training."""
        return sum(shard["tokens"] for shard in self.shards if shard["folder"] == 0)

    @property
    def passes(self) -> list[tuple[float, float]]:
        """The lower and upper bound of each."""
        return list(zip([0.0, *self.bounds], self.bounds, strict=False))


def receipt_path(out: Path, number: int) -> Path:
    """Where the training side's folder keeps a part's receipt."""
    return out / PROGRESS / f"part-{number:05}.json"
