"""`tst generate MODEL PROMPT`"""

import sys

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.hub.options import Decoding, Loading


def command(
    model: str,
    prompt: str,
    /,
    decoding: tyro.conf.OmitArgPrefixes[Decoding],
    loading: tyro.conf.OmitArgPrefixes[Loading],
) -> None:
    """Continue a prompt.

    Args:
        model: A run folder, an export, or a model's name on the hub.
        prompt: The text to continue.
    """
    from torchtitan_tst.hub.generate import generate
    from torchtitan_tst.hub.load import load

    loaded = load(model, loading)
    print(prompt + generate(loaded, prompt, **vars(decoding)))
    if loaded.cache_report:
        print(loaded.cache_report, file=sys.stderr)


def main(args: list[str]) -> None:
    """Run `tst generate` on the arguments that follow its name."""
    parse(command, args=args, prog="tst generate")
