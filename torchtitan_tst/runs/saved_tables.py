"""Bring the rows of a checkpoint's table up to date, without the run that saved it.

Rows are updated lazily, so a saved row lacks the steps since it was last used. Those follow from the table
optimizer's state, which must therefore be read even by whoever wants just the weights.
"""

from torch import Tensor

from torchtitan_tst import pickles
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.stem import adamw, rowwise
from torchtitan_tst.stem.store import Store, Table

CLOCKS = "stem_tables.clocks"  # in the optimizer's state


def state_key(layer: int, name: str) -> str:
    """The key of a field of a layer's `Table`, such as `exp_avg`, in the optimizer's state."""
    return f"stem_tables.{layer}.{name}"


def is_rowwise(saved: SavedState) -> bool:
    """Whether its tables were trained with `stem.optimizer = "rowwise"`."""
    return any(key.endswith(".row_exp_avg_sq") for key in saved.entries)


def catch_up_(saved: SavedState, layer: int, columns: slice, weight: Tensor) -> None:
    """Apply the idle steps to `weight`, which holds these columns of the layer's table as they were saved."""
    if f"optimizer.{CLOCKS}" not in saved or not weight.numel():  # a weights-only save has caught up already
        return

    def read(name: str, part: slice | None) -> Tensor:
        return saved.tensor(f"optimizer.{state_key(layer, name)}", part, dim=1).to(weight.device)

    table: Table
    if is_rowwise(saved):
        table = rowwise.Table(weight, read("row_exp_avg_sq", None))
    else:
        table = adamw.Table(weight, read("exp_avg", columns), read("exp_avg_sq", columns))
    state = pickles.load_saved_value(saved[f"optimizer.{CLOCKS}"])
    store = Store({layer: table}, state["betas"], state["eps"])
    store.load_clock_state(state)
    store.settle()
