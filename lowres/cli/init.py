"""`lowres init`"""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.output import say
from lowres.errors import LowresError, first_few, suggest
from lowres.files import locations
from lowres.files.atomic import write_errors


def _recipes() -> dict[str, Path]:
    return {path.name: path for path in sorted(locations.shipped("recipes").iterdir()) if path.is_dir()}


def init(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE", help="A shipped recipe, such as digits.", autocompletion=lambda: list(_recipes())
        ),
    ],
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="By default, ./RECIPE.")] = None,
) -> None:
    """Copy a shipped recipe to start from."""
    recipes = _recipes()
    source = recipes.get(recipe.lower())
    if source is None:
        raise LowresError(f"there is no recipe `{recipe}`", fix=suggest(recipe, recipes))
    folder = folder or Path(source.name)
    # Skip any runs or data that a launch from a source checkout has left in the recipe's folder.
    files = [path for path in sorted(source.iterdir()) if path.suffix in (".yaml", ".py", ".md")]
    if taken := [str(folder / file.name) for file in files if locations.absolute(folder / file.name).exists()]:
        raise LowresError(f"these files exist already:{first_few(taken)}", fix="name another folder")
    with write_errors(folder, "name another folder"):
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            print(shutil.copyfile(file, folder / file.name))
    say(f"{folder / 'README.md'} says how to get the data and launch.")
