"""The figure that `tst inspect` draws."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.geometry import Geometry


def draw(path: Path, title: str, geometry: Geometry, distinct: dict[int, float]) -> None:
    """Save two plots: the angles between rows by layer, and the distinct rows read by context length."""
    figure = Figure(figsize=(10, 4), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    angles, reads = figure.subplots(1, 2)
    for name, by_layer in geometry.bands.items():
        angles.plot(list(by_layer), list(by_layer.values()), marker="o", label=name)
    angles.axhline(geometry.random, color="black", linestyle="--", label="random rows")
    angles.set(title="Angles between a table's rows", xlabel="Layer", ylabel="95th percentile of |cosine|")
    angles.set_xticks(list(by_layer)[:: 1 + len(by_layer) // 16])
    angles.set_ylim(bottom=0)

    reads.plot(list(distinct), list(distinct.values()), marker="o", label="this text")
    reads.plot(list(distinct), list(distinct), color="black", linestyle="--", label="no token repeats")
    reads.set(title="Rows that one context reads", xlabel="Context length (tokens)", ylabel="Distinct rows")
    reads.set_xscale("log", base=2)
    reads.set_yscale("log", base=2)
    for axis in (reads.xaxis, reads.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes in (angles, reads):
        axes.grid(alpha=0.3)
        axes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot write {path}: {error}") from error
