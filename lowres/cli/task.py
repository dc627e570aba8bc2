"""`lowres task`"""

from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import Assignments
from lowres.cli.output import note
from lowres.config.loading import load_stage
from lowres.errors import ExitCode, LowresError
from lowres.launch.fetch import go_offline_if_fetched
from lowres.launch.task_check import check_rules

app = typer.Typer(help="Check your own task.", no_args_is_help=True)


@app.command()
def check(
    stage: Annotated[Path, typer.Argument(metavar="STAGE.yaml", help="A stage with a `task`.")],
    assignments: Assignments = None,
) -> None:
    """Try a task on a few of its examples, on the CPU. Exits with 2 if it breaks a rule."""
    file, broken = load_stage(stage, assignments or ()), False
    if not file.stage.task:
        raise LowresError("this stage has no `task`", where=str(stage), fix="add `task: my_module:MyTask`")
    go_offline_if_fetched([file.stage], note)
    for rule, violation in check_rules(file):
        if violation is None:
            print(f"ok      {rule}", flush=True)
            continue
        broken |= not violation.only_under_zero3
        level = "warning" if violation.only_under_zero3 else "error"
        print(f"{level:<8}{violation.problem}\n        fix: {violation.fix}")
    if broken:
        raise typer.Exit(ExitCode.BAD_INPUT)
