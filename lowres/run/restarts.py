"""Remember an unfinished `--restart`, so that giving the same command again resumes it."""

from collections.abc import Sequence
from contextlib import suppress

from lowres.files.atomic import write_errors
from lowres.run.folder import RunFolder

RESTART_FILE = ".restart"


def mark_restarted(run: RunFolder, command: str) -> None:
    """Record that the run was set aside for this `command`, which is a digest of all that the launch was given."""
    with write_errors(run.path, "make room on that disk"):
        (run.path / RESTART_FILE).write_text(command, encoding="ascii")


def were_restarted(runs: Sequence[RunFolder], command: str) -> bool:
    with suppress(OSError, ValueError):
        return all((run.path / RESTART_FILE).read_text("ascii") == command for run in runs)
    return False


def forget_restart(run: RunFolder) -> None:
    with suppress(OSError):  # there is none, or the folder is read-only
        (run.path / RESTART_FILE).unlink()
