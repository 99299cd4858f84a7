"""`tst demo`"""

from dataclasses import dataclass
from pathlib import Path

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError


@dataclass
class Demo:
    """Train a tiny model with our methods beside its baseline. No GPU or download, and under 3 minutes on two cores."""

    out: Path = Path("tst-demo")
    """The folder for its text, tokenizer and runs."""

    stem: bool = True
    """Use STEM with bigram rows, and Muon. --no-stem shows superposition alone."""

    steps: int | None = None
    """Train for this many steps instead."""


def main(args: list[str]) -> None:
    """Parse the flags of `tst demo`, then train and sample from the demo's model."""
    options = parse(Demo, args=args, prog="tst demo")
    if options.steps is not None and options.steps < 1:
        raise UsageError("--steps must be at least 1.")
    from torchtitan_tst.demo.story import run_demo

    run_demo(options.out, options.steps, options.stem)
