"""An export gets `stem/formula.py` itself in this file's place."""

from torchtitan_tst.stem.formula import bigram_ids, gated

__all__ = ["bigram_ids", "gated"]
