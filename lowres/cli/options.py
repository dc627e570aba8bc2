"""Options that several commands share."""

from typing import Annotated

import typer

Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a stage key, or profile.KEY. Repeatable."),
]
NoData = Annotated[bool, typer.Option("--no-data", help="Read no data: plan for data.max_seconds and data.max_tokens.")]
