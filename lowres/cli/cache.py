"""`lowres cache`"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import typer

from lowres.config.sizes import format_bytes
from lowres.data.shards import Shards
from lowres.errors import LowresError, counted
from lowres.files import locations

app = typer.Typer(
    help="Show or clear the encoder cache, decoded recordings and streamed weights.", no_args_is_help=True
)


@app.command()
def show() -> None:
    """List what the caches hold."""
    root = locations.encoder_cache()
    for folder in sorted(root.glob("*/")):
        shards = Shards(folder)
        shards.refresh()
        about = shards.about
        what = f"{about['encoder']}, {about['dtype']}, {about['window']} window" if about else "unknown encoder"
        print(f"{what}: {counted(len(shards), 'clip')}, {format_bytes(_size(folder))}, in {folder.name}")
    print(f"{format_bytes(_size(root))} in {root}")
    if folders := sorted((root := locations.converted_weights()).glob("*/")):
        for folder in folders:
            print(f"{_converted_model(folder)}: streamed weights, {format_bytes(_size(folder))}, in {folder.name}")
        print(f"{format_bytes(_size(root))} in {root}")
    if folders := list((root := locations.decoded_audio()).glob("*/")):
        print(f"{counted(len(folders), 'decoded recording')}: {format_bytes(_size(root))} in {root}")


@app.command()
def clear() -> None:
    """Delete the caches. Runs that are training continue, and later runs encode and convert again."""
    others = [root for root in (locations.converted_weights(), locations.decoded_audio()) if any(root.glob("*/"))]
    for root in (locations.encoder_cache(), *others):
        size = _size(root)
        try:
            for folder in root.glob("*/"):
                shutil.rmtree(folder)
        except OSError as error:
            problem = f"cannot clear the cache: {error.strerror or error}"
            raise LowresError(problem, where=str(root), fix="check its permissions") from error
        print(f"{format_bytes(size)} removed from {root}")


def _converted_model(folder: Path) -> str:
    with suppress(OSError, ValueError, AttributeError):
        return ", ".join(f"{key} {value}" for key, value in json.loads((folder / "about.json").read_bytes()).items())
    return "unknown model"


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*.*"):
        with suppress(OSError):  # a running launch may have just renamed the file
            total += path.stat().st_size
    return total
