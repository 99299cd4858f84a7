"""`tst generate MODEL PROMPT`"""

import sys

import tyro

from torchtitan_tst.hub.options import Loading


def command(
    model: str,
    prompt: str,
    /,
    loading: tyro.conf.OmitArgPrefixes[Loading],
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> None:
    """Continue a prompt.

    Args:
        model: A run folder, an export, or a model's name on the hub.
        prompt: The text to continue.
        max_new_tokens: Stop after this many tokens, if the text has not ended.
        temperature: 0 always takes the likeliest token.
        top_p: Sample among the likeliest tokens that together have this probability.
        seed: Decides the samples.
    """
    from torchtitan_tst.hub.generate import generate
    from torchtitan_tst.hub.load import load

    loaded = load(model, loading)
    sampling = {"temperature": temperature, "top_p": top_p}
    print(prompt + generate(loaded, prompt, max_new_tokens=max_new_tokens, seed=seed, **sampling))
    if loaded.cache_report:
        print(loaded.cache_report, file=sys.stderr)


def main(args: list[str]) -> None:
    """Run `tst generate` on the arguments that follow its name."""
    tyro.cli(command, args=args, prog="tst generate")
