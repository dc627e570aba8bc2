"""`lowres report`"""

from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.output import note
from lowres.errors import LowresError
from lowres.files.atomic import read_errors, write_errors
from lowres.files.locations import absolute, shown
from lowres.report.history import read_histories
from lowres.run.folder import RunFolder


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The output_dir of a stage, finished or not.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, report.html in the last RUN.")
    ] = None,
) -> None:
    """Write one HTML file about a run and the stages before it, or comparing several runs, and print its path."""
    folders = [RunFolder.of(absolute(run)) for run in runs]
    stages = read_histories(folders, note)
    from lowres.report.page import render  # matplotlib is slow to import

    path, page = absolute(output) if output else folders[-1].path / "report.html", render(stages)
    if not output and path.exists() and not _is_report(path):
        raise LowresError(
            "lowres did not make this file, and would write over it", where=shown(path), fix="pass --output FILE"
        )
    with write_errors(path, "pass --output FILE"):
        path.write_text(page, encoding="utf-8", errors="replace")
    print(shown(path))


def _is_report(path: Path) -> bool:
    with read_errors(path), path.open("rb") as file:
        return b'<meta name="generator" content="lowres' in file.read(1000)
