"""The `[data]` section of a run's TOML file."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Data:
    """What to train and validate on, how the sources are mixed, and the order in which they are read."""

    train: list[str] = field(default_factory=list)
    """
    What to train on: folders, files or globs of token shards or of text, or hub data sets (`dclm`,
    `fineweb-edu`, `hf:OWNER/NAME[:CONFIG[:SPLIT]]`). Empty: TorchTitan's own training.dataset.
    """

    validation: list[str] = field(default_factory=list)
    """Held-out shards or text, named like data.train. Empty: TorchTitan's own validation.dataset."""

    seed: int = 0
    """Decides the order in which data.train is read."""

    weights: list[float] = field(default_factory=list)
    """
    The share of tokens to take from each entry of data.train; they need not sum to 1.
    Empty: the entries are one source, so each counts by its size.
    """

    weights_from: list[str] = field(default_factory=list)
    """
    Later mixes, each with its first step, as in ["18001: 0.2 0.8"]. The step may also be "switch" or "decay".
    Every source goes on from its place. A source that joins later needs no weight in the earlier mixes.
    """

    superposition_weights: list[float] = field(default_factory=list)
    """The mix until the switch, after which data.weights holds. It is short for an entry of data.weights_from."""

    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    """The token type of files that have no header (nanoGPT, OLMo). Files that state their own ignore it."""

    check_tokenizer: bool = True
    """Refuse other tools' shards if a sample of their tokens does not fit the tokenizer."""

    text_field: str = "text"
    """The field or column that holds a document's text. Dots lead into nested ones, as in "page.body"."""

    parse_special_tokens: bool = False
    """
    Read a special token's name in the text, such as <s>, as that token. Set it for text that holds real
    markers. A run keeps the way it began with.
    """

    skip_broken_records: bool = False
    """Leave out and count records of text that cannot be read. Otherwise the run saves and stops at the first."""

    skip_steps: list[str] = field(default_factory=list)
    """
    Steps whose batches are dropped, as in ["1200-1250"]. Later batches move up, and the next range counts
    steps after that move. `tst rollback` fills it in from the steps of the log.
    """
