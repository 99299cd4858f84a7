"""Lay a study out for the terminal, as Markdown and as one HTML page, and save it."""

import base64
import io
import re
from hashlib import sha256
from html import escape
from pathlib import Path

from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_whole
from torchtitan_tst.studies.report import plots
from torchtitan_tst.studies.report.compare import Study
from torchtitan_tst.studies.report.tables import Table, every_run, heat_maps, summary

MAKER = "tst report 1"
HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Training report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1e21; background: #fff;
       max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .2rem }
p { color: #555; margin: .2rem 0 .6rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .7rem; border-bottom: 1px solid #ddd; text-align: right; vertical-align: top }
th:first-child, td:first-child { text-align: left }
td span { white-space: nowrap }
td small { color: #555; display: block }
li { color: #8a4b00 }
img { width: 100% }
summary { cursor: pointer }
</style>
<h1>Training report</h1>
"""


def show(study: Study) -> None:
    """Print the summary tables, heat maps and notes to the terminal."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    for table in (*summary(study), *heat_maps(study)):
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in table.header:
            grid.add_column(_printable(name), overflow="fold")
        for row in table.rows:
            grid.add_row(*map(_printable, row))
        console.print(_printable(table.title), style="bold")
        console.print(table.caption, grid, "", sep="\n")
    for note in study.notes:
        console.print(_printable(note))


def markdown(study: Study) -> bytes:
    """The summary tables, heat maps and notes, as the bytes of a Markdown file."""

    def plain(text: str) -> str:
        return re.sub(r"[\\`*\[\]<|&$~!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _printable(text))

    parts = []
    for table in (*summary(study), *heat_maps(study)):
        rows = [table.header, ["---"] * len(table.header), *table.rows]
        grid = "\n".join(f"| {' | '.join(map(plain, row))} |" for row in rows)
        parts += [f"### {plain(table.title)}", grid, table.caption]
    return _sealed("\n\n".join([*parts, *(f"- {plain(note)}" for note in study.notes)]) + "\n\n")


def page(study: Study) -> bytes:
    """The whole report, as the bytes of one HTML file with its plots embedded."""
    parts = [
        HEAD,
        *map(_html_table, summary(study)),
        f"<ul>{''.join(f'<li>{_html(note)}</li>' for note in study.notes)}</ul>",
        "<h2>Final loss against cost</h2>",
        "<p>Bars are one standard deviation over seeds. A hollow mark's LR has not decayed.</p>",
        _image(plots.final_losses(study), "Final held-out loss against FLOPs and wall time"),
        *map(_html_table, heat_maps(study)),
        "<h2>During training</h2>",
        "<p>Always next-token loss, as the mean over seeds in a band from the lowest to the highest. "
        "Compare where the curves end: before its decay, a run looks worse than it is.</p>",
        _image(plots.curves(study, zoom=True), "Held-out loss against steps, FLOPs, tokens and wall time"),
        "<details><summary>The whole range of loss</summary>",
        _image(plots.curves(study, zoom=False), "The same curves, over the whole range of loss"),
        "</details>",
        _html_table(every_run(study)),
    ]
    return _sealed("\n".join(parts) + "\n</html>\n")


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
    return text.encode() + _seal(text.encode())


def _seal(content: bytes) -> bytes:
    return f"<!-- {MAKER} {sha256(content).hexdigest()[:16]} -->\n".encode()


def _is_untouched_report(content: bytes) -> bool:
    if content.startswith(b"\x89PNG"):
        return f"Software\0{MAKER}".encode() in content[:200]
    return not content or content.endswith(_seal(content[: -len(_seal(b""))]))


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)


def _html(text: str) -> str:
    return escape(_printable(text))


def _html_table(table: Table) -> str:
    lines = ["".join(f"<th>{_html(name)}</th>" for name in table.header)]
    for number, row in enumerate(table.rows):
        cells = (_cell(text, table.shades.get((number, column))) for column, text in enumerate(row))
        lines.append("".join(cells))
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f"<h2>{_html(table.title)}</h2>\n<p>{table.caption}</p>\n<div><table>\n{body}\n</table></div>"


def _cell(text: str, shade: float | None) -> str:
    colour = "" if shade is None else f' style="background: {to_hex(colormaps["RdBu_r"](0.25 + shade / 2))}"'
    value, found, notes = text.partition(" (n=")
    content = f"<span>{_html(value)}</span> <small>(n={_html(notes)}</small>" if found else _html(text)
    return f"<td{colour}>{content}</td>"


def _image(figure: Figure, description: str) -> str:
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
    return f'<img alt="{description}" src="{source}">'
