"""How a launch ended. The ranks write it in a file that their launcher names, and the launcher acts on it."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torchtitan_tst.files import write_json

ENDING_FILE = "TST_ENDING_FILE"


@dataclass(frozen=True)
class Ending:
    """A launch that fails leaves none."""

    finished: bool = False
    """The run has reached its last step, now or earlier."""

    interrupted: bool = False
    """A signal or the launcher stopped it with steps left, and the user made no STOP file."""

    advanced: bool = False
    """It saved a later step than the one it began from."""

    scoring: list[str] = field(default_factory=list)
    """The `tst eval` command that is still to be run, if any."""

    @classmethod
    def read(cls, path: Path) -> "Ending | None":
        """None if the launch failed."""
        return cls(**json.loads(path.read_bytes())) if path.exists() else None

    def tell_launcher(self) -> None:
        """Write it in the launcher's file. Under plain torchrun there is none, and this does nothing."""
        if path := os.environ.get(ENDING_FILE):
            write_json(Path(path), asdict(self))
