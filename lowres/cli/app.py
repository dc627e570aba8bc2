"""The `lowres` command. Commands import torch only once their input has been checked."""

import errno
import io
import sys
from typing import Annotated

import typer

from lowres.cli import cache, data, profile, task
from lowres.cli.compare import compare
from lowres.cli.doctor import doctor
from lowres.cli.estimate import estimate
from lowres.cli.evaluate import evaluate
from lowres.cli.export import export
from lowres.cli.fetch import fetch
from lowres.cli.generate import generate
from lowres.cli.init import init
from lowres.cli.launch import launch
from lowres.cli.output import say
from lowres.cli.report import report
from lowres.cli.run import run
from lowres.cli.schema import schema
from lowres.cli.speak import speak
from lowres.errors import LowresError
from lowres.files.locations import too_long_error
from lowres.files.streams import never_failing
from lowres.libraries import built_in_kernels_only
from lowres.version import __version__

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (launch, compare, estimate, fetch, generate, speak, export, report, init, doctor, schema):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command("eval")(evaluate)
app.add_typer(profile.app, name="profile")
app.add_typer(data.app, name="data")
app.add_typer(task.app, name="task")
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lowres {__version__}")
        raise typer.Exit


@app.callback()
def lowres(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fine-tune audio-LLMs on small GPUs."""
    if context.invoked_subcommand != "run":  # a user's script chooses its own kernels
        context.with_resource(built_in_kernels_only())
    if context.invoked_subcommand in ("launch", "eval"):
        sys.stderr = never_failing(sys.stderr)


def _run_command() -> None:
    try:
        app(prog_name="lowres")
    except OSError as error:
        # A path may also become too long when lowres adds a name to it.
        if error.errno == errno.ENAMETOOLONG:
            raise too_long_error(error.filename) from error
        raise


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # printing an answer must not fail in an ASCII locale
    try:
        _run_command()
    except LowresError as error:
        say(f"error: {error}")
        sys.exit(int(error.exit_code))
