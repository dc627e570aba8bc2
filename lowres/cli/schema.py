"""`lowres schema`"""

import json
from typing import Annotated, Literal

import typer

from lowres.config.json_schema import profile_schema, stage_schema


def schema(kind: Annotated[Literal["stage", "profile"], typer.Argument(metavar="stage|profile")]) -> None:
    """Print a JSON Schema, with which an editor completes and checks your YAML."""
    print(json.dumps(stage_schema() if kind == "stage" else profile_schema(), indent=2))
