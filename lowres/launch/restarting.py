"""Carry out `--restart`, so that a launch which is interrupted can be resumed with the flag or without it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from lowres.config.loading import ProfileFile, StageFile
from lowres.files.locations import shown
from lowres.files.stamps import digest, stamps
from lowres.run.folder import RunFolder
from lowres.run.lock import locked
from lowres.run.own_files import set_aside
from lowres.run.restarts import mark_restarted
from lowres.tasks.user.loading import source_files

# How long to wait for the workers of a killed launcher to exit.
ORPHAN_TIMEOUT_SECONDS = 5


def runs_of(files: Sequence[StageFile]) -> list[RunFolder]:
    return [RunFolder(Path(file.stage.output_dir)) for file in files]


def command_digest(files: Sequence[StageFile], source: ProfileFile, *, rehearse: bool) -> str:
    """Digest what a launch is given. If none of it has changed, starting over would only repeat the same steps."""
    code = [*Path(__file__).parents[1].rglob("*.py"), *(path for file in files for path in source_files(file.stage))]
    given = [file.stage.model_dump() for file in files], source.profile.model_dump(), rehearse
    return digest([given, *stamps(sorted(code))])


def set_runs_aside(runs: Sequence[RunFolder], command: str | None, note: Callable[[str], None]) -> None:
    """Set all the runs aside before any stage trains. The last goes first, so that none outlasts its `init_from`."""
    with ExitStack() as locks:
        for run in runs:
            locks.enter_context(locked(run, "launcher"))
            locks.enter_context(locked(run, "workers", ORPHAN_TIMEOUT_SECONDS))
        for run in reversed(runs):
            if old := set_aside(run):
                note(f"the earlier run is now in {shown(old)}")
            if command:
                mark_restarted(run, command)
