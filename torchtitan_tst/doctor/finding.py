"""What one check found, and how it travels from a rank to the report."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Literal

PREFIX = "tst-doctor: "
VERSIONS, DEVICES, FOLDER, KERNELS = "Versions", "Devices", "Dump folder", "Kernels"
COLLECTIVES, TRAINING = "Collectives", "Training"


@dataclass(frozen=True)
class Finding:
    """`host`, `rank` and `ranks` say who found it, if a rank did."""

    check: str
    state: Literal["ok", "FAILED", "skipped"]
    detail: str
    host: str = ""
    rank: int = 0
    ranks: int = 1

    def to_line(self) -> str:
        """Ranks report through their output, which arrives even where no folder is shared."""
        return f"\n{PREFIX}{json.dumps(asdict(self))}\n"


def findings_in(log: str) -> list[Finding]:
    """Those that ranks have written into a job's output."""
    return [Finding(**json.loads(line)) for line in re.findall(rf"^{PREFIX}(\{{.*\}})$", log, re.M)]
