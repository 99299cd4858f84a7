"""How to open a model. Every command that takes one has these flags, so this file imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchtitan_tst.errors import UsageError


@dataclass(frozen=True)
class Loading:
    """How to open the model."""

    step: int | None = None
    """Of a run folder, the checkpoint to use. Unset: the latest."""

    device: str | None = None
    """Such as cpu or cuda:1. Unset: a GPU if there is one."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type to compute in. auto is the type of the saved weights."""

    tables: Literal["device", "host", "disk"] = "device"
    """Where STEM's tables live. disk maps the export's files into memory."""

    cache_bytes: int | None = None
    """Device memory for the hot rows of host or disk tables. Unset: a tenth of the rows."""

    cache_policy: Literal["lfu", "lru"] = "lfu"
    """Whether the cache keeps the most frequently or the most recently used rows."""

    edits: tuple[Path, ...] = ()
    """Files from `tst edit` to apply. Where two overlap, the later one wins."""

    bos: bool | None = None
    """Whether a text begins with BOS. Unset: as in training, or as a hub model's tokenizer has it."""

    trust_remote_code: bool = False
    """Run code that comes with someone else's model. Our own exports do not need it."""

    def check(self) -> None:
        """Raise `UsageError` if `tables` is unknown, or `cache_bytes` is negative or set for device tables."""
        if self.tables not in ("device", "host", "disk"):
            raise UsageError(f"--tables {self.tables} must be device, host or disk.")
        if self.cache_bytes is not None and (self.cache_bytes < 0 or self.tables == "device"):
            raise UsageError("--cache-bytes must be 0 or more, and needs --tables host or --tables disk.")
