"""Stop stock TorchTitan from reading a checkpoint of which it would silently drop a part.

Its `convert_to_hf` never imports the plugin, and asks a checkpoint only for the weights that it knows. For a model
with tables in mode `add`, or with balanced experts, it would write another model. The one thing of ours that it
does read is the checkpoint's metadata. So there we pickle a call to `refuse_stock_reader`.

Checkpoints name this module and that function, so neither may move.
"""

import sys
from dataclasses import dataclass
from typing import Any


def refuse_stock_reader(what: str) -> str:
    """Raise in a process that uses TorchTitan and, apart from this call, nothing of ours."""
    uses_us = any(name.startswith(f"{__package__}.") and name != __name__ for name in sys.modules)
    if "torchtitan" in sys.modules and not uses_us:
        raise RuntimeError(
            f"This checkpoint has {what}, which stock TorchTitan would leave out. Use `tst export`."
        )
    return what


@dataclass(frozen=True)
class Guard:
    """Unpickles as a call to `refuse_stock_reader`."""

    what: str

    def __reduce__(self) -> tuple[Any, ...]:
        return refuse_stock_reader, (self.what,)
