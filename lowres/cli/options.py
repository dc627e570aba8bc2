"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a stage key, or profile.KEY. Repeatable."),
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="The output_dir of a finished stage.")]
Trusted = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that the run names: its model's own, or its task.")
]
NoData = Annotated[bool, typer.Option("--no-data", help="Read no data: plan for data.max_seconds and data.max_tokens.")]
ProfileName = Annotated[str, typer.Option(help="A shipped profile (4x24g, cpu, ...), one of your own, or a path.")]
Cpu = Annotated[bool, typer.Option("--cpu", help="Rehearse a GPU profile on the CPU, in fp32.")]
