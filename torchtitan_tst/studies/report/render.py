"""Lay a study out for the terminal, as Markdown and as one HTML page, and save it."""

import base64
import io
import re
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_whole
from torchtitan_tst.readable import printable
from torchtitan_tst.studies.report import plots
from torchtitan_tst.studies.report.compare import Study
from torchtitan_tst.studies.report.tables import every_run, heat_maps, summary
from torchtitan_tst.studies.report.verdict import compared, verdict

MAKER = "tst report 1"


def show(study: Study) -> None:
    """Print the verdict, summary tables, heat maps and notes to the terminal."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    console.print("Verdict", style="bold")
    console.print(*map(printable, verdict(study)), "", sep="\n")
    console.print(*(printable(f"{name}: {text}") for name, text in compared(study).items()), "", sep="\n")
    for table in (*summary(study), *heat_maps(study)):
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in table.header:
            grid.add_column(printable(name), overflow="fold")
        for row in table.rows:
            grid.add_row(*map(printable, row))
        console.print(printable(table.title), style="bold")
        console.print(table.caption, grid, "", sep="\n")
    for note in study.notes:
        console.print(printable(note))


def markdown(study: Study) -> bytes:
    """The verdict, summary tables, heat maps and notes, as the bytes of a Markdown file."""

    def plain(text: str) -> str:
        return re.sub(r"[\\`*\[\]<|&$~!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    facts = "\n".join(f"- {name}: {plain(text)}" for name, text in compared(study).items())
    parts = ["### Verdict", plain(" ".join(verdict(study))), facts]
    for table in (*summary(study), *heat_maps(study)):
        rows = [table.header, ["---"] * len(table.header), *table.rows]
        grid = "\n".join(f"| {' | '.join(map(plain, row))} |" for row in rows)
        parts += [f"### {plain(table.title)}", grid, table.caption]
    return _sealed("\n\n".join([*parts, *(f"- {plain(note)}" for note in study.notes)]) + "\n\n")


def page(study: Study) -> bytes:
    """The whole report, as the bytes of one HTML file with its plots embedded."""
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"printable": printable, "colour": _colour}
    text = templates.get_template("page.html.jinja").render(
        verdict=verdict(study),
        compared=compared(study),
        summary=summary(study),
        notes=study.notes,
        heat_maps=heat_maps(study),
        every_run=every_run(study),
        final_losses=_data_url(plots.final_losses(study)),
        zoomed_curves=_data_url(plots.curves(study, zoom=True)),
        whole_curves=_data_url(plots.curves(study, zoom=False)),
    )
    return _sealed(text + "\n")


def picture(study: Study) -> bytes:
    """The plot of final loss against cost, as the bytes of a PNG file."""
    plots.final_losses(study).savefig(content := io.BytesIO(), dpi=130, metadata={"Software": MAKER})
    return content.getvalue()


def save(files: dict[Path, bytes]) -> None:
    """An earlier report is replaced, unless it has been edited. No other file is."""
    try:
        for path in files:
            if path.exists() and not _is_untouched_report(path.read_bytes()):
                raise UsageError(f"{path} exists, and is not an unedited report. Name another file.")
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def _sealed(text: str) -> bytes:
    """With a checksum as its last line, by which `save` knows that nobody has added notes to it."""
    return text.encode() + _seal(text.encode())


def _seal(content: bytes) -> bytes:
    return f"<!-- {MAKER} {sha256(content).hexdigest()[:16]} -->\n".encode()


def _is_untouched_report(content: bytes) -> bool:
    if content.startswith(b"\x89PNG"):
        return f"Software\0{MAKER}".encode() in content[:200]
    return not content or content.endswith(_seal(content[: -len(_seal(b""))]))


def _colour(shade: float) -> str:
    return to_hex(colormaps["RdBu_r"](0.25 + shade / 2))


def _data_url(figure: Figure) -> str:
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
