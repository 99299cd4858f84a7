"""The `[stem]` section."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from torchtitan_tst.errors import UsageError

MAX_BIGRAM_ROWS = 2**24  # planning a step takes time for each row


def one_word(metavar: str) -> Any:
    """Has a setting's flag take one word as text, whatever types the setting may have in a file."""
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: words[0],
        is_instance=lambda value: True,
        str_from_instance=lambda value: [str(value)],
    )


@dataclass
class Stem:
    """STEM: give chosen feed-forward layers a table with a row for each token id, and set how the tables train."""

    layers: Annotated[str | list[int], one_word("{1/3,1/2,all,N,N,...}")] = ""
    """Layers with a table: "1/3" (1, 4, 7, ...), "1/2" (1, 3, 5, ...), "all" (but 0) or a list. Empty: none."""

    mode: Literal["up", "gate", "add"] = "up"
    """What the table replaces. add keeps both projections, and is the way to upgrade a trained model."""

    bigram_rows: int = 0
    """
    Rows added to each table for pairs of tokens, up to 16,777,216. A token also reads the row of a hash of it and
    the one before.
    """

    optimizer: Literal["adamw", "rowwise"] = "adamw"
    """The tables' optimizer. rowwise keeps one number a row, so tables take a third of the memory."""

    placement: Literal["device", "host"] = "device"
    """Where tables and their optimizer state live."""

    lr_scale: float = 1.0
    """The tables' learning rate, as a multiple of the backbone's."""

    weight_decay: float | None = None
    """The tables' weight decay. Unset: the backbone's."""

    init_scale: float | None = None
    """Multiplies the tables' Xavier-normal start. Unset: 1, or 0 in mode add."""

    def method(self, n_layers: int) -> dict[str, Any] | None:
        """The settings that decide the model's shape, or None for a dense model."""
        for key in ("lr_scale", "weight_decay", "init_scale"):
            if (value := getattr(self, key)) is not None and not 0 <= value < math.inf:
                raise UsageError(f"stem.{key} = {value} must be 0 or more.")
        layers = choose_layers(self.layers, n_layers)
        if not 0 <= self.bigram_rows <= MAX_BIGRAM_ROWS:
            raise UsageError(f"stem.bigram_rows = {self.bigram_rows} must be from 0 to {MAX_BIGRAM_ROWS:,}.")
        bigrams = {"bigram_rows": self.bigram_rows} if self.bigram_rows else {}
        return {"layers": layers, "mode": self.mode, **bigrams} if layers else None

    @property
    def start_scale(self) -> float:
        """`init_scale`, or its default: 0 in mode add, so that a trained model starts unchanged, and otherwise 1."""
        return float(self.mode != "add") if self.init_scale is None else self.init_scale


def choose_layers(choice: str | list[int], n_layers: int) -> list[int]:
    """The sorted layers that a choice names. On the command line, a list is text such as `1,4,7`."""
    if isinstance(choice, str):
        text = choice.strip()
        if every := re.fullmatch(r"all|1/([1-9]\d{0,5})", text):
            choice = list(range(1, n_layers, int(every[1] or 1))) or [1]
        elif re.fullmatch(r"\[?[\d, ]{0,9999}\]?", text):
            choice = [int(number[:9]) for number in re.findall(r"\d+", text)]
        else:
            raise UsageError(
                f'stem.layers = {text!r} must be "1/3", "1/2", "all" or a list such as [1, 4, 7].'
            )
    if outside := [layer for layer in choice if not 0 <= layer < n_layers]:
        raise UsageError(f"stem.layers names layer {outside[0]}, but the model's are 0 to {n_layers - 1}.")
    return sorted(set(choice))
