"""Token-Superposition Training and STEM for TorchTitan, and for any other training loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchtitan_tst.superposition.bags import bag_embedding, fold
    from torchtitan_tst.superposition.loss import bag_cross_entropy

__version__ = "0.1.0"
__all__ = ["bag_cross_entropy", "bag_embedding", "fold"]

_HOMES = {"bag_cross_entropy": "loss", "bag_embedding": "bags", "fold": "bags"}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `tst --help` should not wait for.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.superposition.{_HOMES[name]}"), name)
