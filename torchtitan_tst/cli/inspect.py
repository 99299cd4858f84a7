"""`tst inspect MODEL --out tables.png` and `tst inspect MODEL --token " Spain"`"""

from pathlib import Path
from typing import Any

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.options import Loading

COUNTED_TOKENS = 2**22


def command(
    model: str,
    /,
    loading: tyro.conf.OmitArgPrefixes[Loading],
    token: str | None = None,
    top: int = 8,
    out: Path | None = None,
    text: tuple[str, ...] = (),
    context: int | None = None,
) -> None:
    """Show the geometry of STEM's tables and the rows that a context reads, or a token's nearest neighbours.

    Args:
        model: A run folder, an export, or a model's name on the hub.
        token: List this token's nearest neighbours in each table instead. A leading space counts.
        top: How many neighbours to list.
        out: A new .png, .svg or .pdf file for the plot.
        text: Text or shards that give tokens' frequencies and the contexts. For a run, by default data.train.
        context: The longest context to count distinct rows in. By default the model's.
    """
    if top < 1 or (context is not None and context < 1):
        raise UsageError("--top and --context must be at least 1.")
    if out and (token or out.exists() or not out.suffix):
        raise UsageError("--out must be a new .png, .svg or .pdf file, and does not go with --token.")
    from torchtitan_tst.hub.geometry import neighbours
    from torchtitan_tst.hub.load import load

    loaded = load(model, loading)
    print(f"{model}: tables of {loaded.stem['rows']:,} rows in layers {loaded.stem['layers']}")
    if token is None:
        return _show_tables(loaded, text, context or loaded.model.config.max_position_embeddings, out)
    for layer, nearest in neighbours(loaded, token, top).items():
        print(f"Layer {layer}: " + ", ".join(f"{word!r} {cosine:.2f}" for word, cosine in nearest))


def _show_tables(loaded: Any, text: tuple[str, ...], context: int, out: Path | None) -> None:
    from rich.console import Console
    from rich.table import Table

    from torchtitan_tst.data.config import Data
    from torchtitan_tst.hub.geometry import distinct_rows, geometry, row_of_token
    from torchtitan_tst.hub.plot import draw
    from torchtitan_tst.hub.sample import data_section, sample_rows

    data = data_section(loaded.saved.description) if loaded.saved else Data()
    tokenizer = loaded.saved.tokenizer if loaded.saved else loaded.folder
    ids = sample_rows("--text", text or data.train, tokenizer, data, length=context, tokens=COUNTED_TOKENS)
    found, distinct = geometry(loaded, ids), distinct_rows(row_of_token(loaded)[ids])

    angles = Table("Layer", *found.bands, "random rows", box=None, title="95th percentile of |cosine|")
    for layer in loaded.stem["layers"]:
        angles.add_row(
            str(layer), *(f"{band[layer]:.3f}" for band in found.bands.values()), f"{found.random:.3f}"
        )
    reads = Table("Context", "Distinct rows", box=None)
    for length, rows in distinct.items():
        reads.add_row(f"{length:,}", f"{rows:,.1f}")
    Console(highlight=False).print(angles, "", reads)
    if out:
        draw(out, loaded.name, found, distinct)
        print(f"Saved {out}")


def main(args: list[str]) -> None:
    """Run `tst inspect` on the arguments that follow its name."""
    parse(command, args=args, prog="tst inspect")
