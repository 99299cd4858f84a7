"""`tst batch RUN --step N`"""

import json as json_module
import logging
from dataclasses import asdict
from pathlib import Path

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.readable import printable


def command(run: Path, /, step: int, characters: int | None = None, json: bool = False) -> None:
    """Print the text that a step of a run read, with the source of each sequence.

    Args:
        run: The run's dump folder.
        step: As the log numbers it. A step that is still to come shows what it will read.
        characters: Show only so much of each sequence. By default all of it.
        json: Print one JSON object a line, with the token ids too.
    """
    if characters is not None and characters < 0:
        raise UsageError("--characters must be 0 or more.")
    logging.disable(logging.WARNING)
    from torchtitan_tst import plugin  # noqa: F401
    from torchtitan_tst.hosts.titan_toml.data.replay import batch_of

    sequences = batch_of(run, step)
    for number, sequence in enumerate(sequences, 1):
        text = sequence.text[:characters]
        if json:
            print(json_module.dumps(asdict(sequence) | {"text": text}))
            continue
        place = f", {sequence.file} from token {sequence.offset:,}" if sequence.file else ""
        print(printable(f"--- Step {step}, sequence {number} of {len(sequences)}: {sequence.source}{place}"))
        print(printable(text, also="\n\t"))


def main(args: list[str]) -> None:
    """Run `tst batch` on the arguments that follow its name."""
    parse(command, args=args, prog="tst batch")
