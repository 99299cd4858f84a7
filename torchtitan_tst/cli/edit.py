"""`tst edit MODEL --source Spain --target Germany --prompt "The capital of Spain is"`"""

from pathlib import Path

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.options import Editing, Loading


def command(
    model: str,
    /,
    editing: tyro.conf.OmitArgPrefixes[Editing],
    loading: tyro.conf.OmitArgPrefixes[Loading],
    prompt: str | None = None,
    out: Path | None = None,
    top: int = 5,
) -> None:
    """Make one entity read another's rows in STEM's tables, and show the effect. The model is not changed.

    Args:
        model: A run folder, an export, or a model's name on the hub.
        prompt: A text that mentions the source, to predict from. By default the source alone.
        out: Save the edit here, for the --edits of any command.
        top: How many predictions to show.
    """
    from rich.console import Console
    from rich.table import Table

    from torchtitan_tst.hub.edit import Edit, next_tokens, spellings
    from torchtitan_tst.hub.load import load
    from torchtitan_tst.hub.loaded import encode_prompt

    edit = Edit(**vars(editing))
    if top < 1:
        raise UsageError("--top must be at least 1.")
    loaded, prompt = load(model, loading), prompt or edit.source
    tokenizer = loaded.tokenizer
    before = next_tokens(loaded, prompt)
    with edit.apply(loaded):
        after = next_tokens(loaded, prompt)
    if not edit.mentions(tokenizer, encode_prompt(loaded, prompt)):
        raise UsageError(f"The prompt does not mention {edit.source!r} in tokens of its own. Case matters.")

    source_tokens, target_tokens = (
        [tokenizer.decode(token) for token in spellings(tokenizer, text)[1]]
        for text in (edit.source, edit.target)
    )
    print(f"{source_tokens} reads the rows of {target_tokens}")
    table = Table("Before", "", "After", "", box=None)
    for tokens in zip(
        *(each.argsort(descending=True)[:top].tolist() for each in (before, after)), strict=True
    ):
        cells = (
            (repr(tokenizer.decode(t)), f"{each[t]:.2%}")
            for t, each in zip(tokens, (before, after), strict=True)
        )
        table.add_row(*(cell for pair in cells for cell in pair))
    Console(markup=False, emoji=False, highlight=False).print(table)
    if out:
        edit.write(out)
        print(f"Saved {out}")


def main(args: list[str]) -> None:
    """Run `tst edit` on the arguments that follow its name."""
    parse(command, args=args, prog="tst edit")
