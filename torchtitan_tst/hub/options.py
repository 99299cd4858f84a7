"""The options of the commands that take a model. They are also their flags, so this file imports nothing heavy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchtitan_tst.errors import UsageError

Scheme = Literal["average", "pad-left", "pad-right", "copy", "subset"]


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


@dataclass(frozen=True)
class Exporting:
    """How to export the model."""

    step: int | None = None
    """The checkpoint to export, even one from before the switch. Unset: the latest."""

    average: int = 1
    """Export the mean of this many checkpoints: that one and those before it."""

    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type of the saved weights."""

    shard_bytes: int = 2**31
    """The size of a weights file, which also bounds the memory used."""

    bos: bool | None = None
    """Whether the tokenizer begins a text with BOS. Unset: as the model learned it."""

    tokenizer: str | None = None
    """For a train spec with a tokenizer of its own: a folder or hub name of one that gives the same tokens."""

    table_bits: Literal[8] | None = None
    """Store STEM's tables in 8 bits, with one scale a row."""

    table_rows: int | None = None
    """Keep this many rows in each table. Rare tokens share the last."""

    drop_expert_bias: bool = False
    """Give up an MoE's balancing bias, to get the stock Qwen3-MoE class."""

    held_out: Sequence[str] = ()
    """Text or shards on which to measure those options' cost. Unset: data.validation."""

    held_out_tokens: int = 2**16
    """How many tokens to measure it on."""

    count_on: Sequence[str] = ()
    """Text or shards that say which tokens are rare. Unset: data.train."""

    def __post_init__(self) -> None:
        if min(self.average, self.shard_bytes, self.held_out_tokens) < 1:
            raise UsageError("--average, --shard-bytes and --held-out-tokens must be at least 1.")


@dataclass(frozen=True)
class Scoring:
    """How to score the model."""

    data_dir: Path | None = None
    """Read the tasks' data from TASK/SPLIT.jsonl.gz in this folder, not from the hub."""

    limit: int | None = None
    """Examples to score in each task. Unset: all."""

    num_fewshot: int | None = None
    """Examples in each prompt. Unset: the task's own number."""

    batch_size: int = 8
    """Texts scored at once."""

    max_length: int | None = None
    """Longer texts lose their start. Unset: the model's context."""

    out: Path | None = None
    """A new file for lm-eval's results JSON. Unset: for a run, RUN_DIR/eval/step-N.json."""

    wandb: bool = False
    """Also log the scores to the run's wandb run."""

    def __post_init__(self) -> None:
        counts = {"--limit": self.limit, "--batch-size": self.batch_size, "--max-length": self.max_length}
        if low := [flag for flag, value in counts.items() if value is not None and value < 1]:
            raise UsageError(f"{low[0]} must be at least 1.")
        if self.num_fewshot is not None and self.num_fewshot < 0:
            raise UsageError("--num-fewshot must be 0 or more.")


@dataclass(frozen=True)
class Decoding:
    """How to choose the next tokens."""

    max_new_tokens: int = 64
    """Stop after this many tokens, if the text has not ended."""

    temperature: float = 0.0
    """0 always takes the likeliest token."""

    top_p: float = 1.0
    """Sample among the likeliest tokens that together have this probability."""

    seed: int = 0
    """Decides the samples."""

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or not 0 <= self.temperature < math.inf or not 0 < self.top_p <= 1:
            raise UsageError(
                "--max-new-tokens must be 1 or more, --temperature 0 or more, and --top-p in (0, 1]."
            )


@dataclass(frozen=True)
class Editing:
    """Which entity reads which rows."""

    source: str
    """The entity as texts mention it, with or without a space before it."""

    target: str
    """The entity whose rows it reads."""

    scheme: Scheme = "average"
    """What to do when the two have different numbers of tokens."""

    layers: tuple[int, ...] = ()
    """The layers to edit. Unset: all that have a table."""

    keep: tuple[int, ...] = ()
    """For subset, which of the target's tokens to use, from 0. Unset: evenly spaced ones."""
