"""An export gets `stem/formula.py` itself in this file's place."""

from torchtitan_tst.stem.formula import gated

__all__ = ["gated"]
