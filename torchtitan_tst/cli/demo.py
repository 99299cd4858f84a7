"""`tst demo`"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from torchtitan_tst.errors import UsageError


@dataclass
class Demo:
    """Train a tiny model through both phases, with no GPU and no download. About 3 minutes on two cores."""

    out: Path = Path("tst-demo")
    """The folder for its text, tokenizer and run."""

    stem: bool = False
    """Give the model a STEM layer."""

    steps: int | None = None
    """Train for this many steps instead."""


def main(args: list[str]) -> None:
    """Parse the flags of `tst demo`, then train and sample from the demo's model."""
    options = tyro.cli(Demo, args=args, prog="tst demo")
    if options.steps is not None and options.steps < 1:
        raise UsageError("--steps must be at least 1.")
    from torchtitan_tst.demo.story import run_demo

    run_demo(options.out, options.steps, options.stem)
