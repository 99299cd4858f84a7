"""`tst report RUN_DIR... [--out FILE.html] [--markdown FILE.md] [--png FILE.png]`"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.errors import UsageError


@dataclass
class Report:
    """Compare runs with their baselines, at equal FLOPs, equal data and equal loss."""

    runs: tyro.conf.Positional[list[Path]]
    """Dump folders, or folders of them such as a sweep's."""

    out: Path | None = None
    """Write a self-contained HTML page here."""

    markdown: Path | None = None
    """Write the tables here, as Markdown."""

    png: Path | None = None
    """Write the plot of final loss against FLOPs and wall time here."""

    baseline: Path | None = None
    """Compare all runs with this one, in all its seeds and lengths. Unset: each with its own baseline."""


def main(args: list[str]) -> None:
    """Compare the named runs, print the tables, and save the files that the flags ask for."""
    options = parse(Report, args=args, prog="tst report")
    from torchtitan_tst.studies.report import render
    from torchtitan_tst.studies.report.compare import study
    from torchtitan_tst.studies.report.outcome import read_outcomes

    wanted = [(options.out, render.page), (options.markdown, render.markdown), (options.png, render.picture)]
    files = {path.resolve(): draw for path, draw in wanted if path}
    if not options.runs:
        raise UsageError("Name at least one run's dump folder, or a sweep's folder.")
    if len(files) < sum(path is not None for path, _ in wanted):
        raise UsageError("--out, --markdown and --png must name different files.")
    compared = study(read_outcomes(options.runs), options.baseline)
    render.show(compared)
    render.save({path: draw(compared) for path, draw in files.items()})
    for path in files:
        print(f"Saved {path}")
